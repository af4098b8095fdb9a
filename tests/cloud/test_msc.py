"""Beside Multi-Storage Client: its profiles, and the URLs that stay its own."""

import json
import os

import pytest
from megatron.core.msc_utils import MultiStorageClientFeature

from megatron_plugin import FastLoadStrategy, save_and_time
from megatron_plugin.stores.objects import addresses
from tests.support import buckets
from tests.support.ranks import on_ranks
from tests.support.sharded import load_like, model, whole
from tests.support.tensors import assert_same_bits

pytestmark = [pytest.mark.cloud, pytest.mark.msc]


def save_and_load(rank, url, variables, has_extra):
    os.environ.update(variables)
    MultiStorageClientFeature.enable()
    if not has_extra:
        addresses._is_installed = lambda package: False
    record = save_and_time(whole(model(1)), url, step=1)
    for strategy in (FastLoadStrategy(), None):
        assert_same_bits(load_like(model(0), url, strategy), model(1))
    return record.backend


@pytest.mark.parametrize(
    ("url", "has_extra", "backend"),
    [
        ("msc://lab/1", True, "object"),
        ("s3://mapped/1", True, "object"),
        ("msc://unusual/1", True, "stock"),
        ("msc://lab/1", False, "stock"),
        ("s3://mapped/1", False, "stock"),
    ],
)
def test_a_profile_is_ours_if_we_know_all_of_it_and_works_either_way(
    bucket, tmp_path, url, has_extra, backend
):
    def profile(**more):
        keys = {"access_key": buckets.ACCESS_KEY, "secret_key": "${LAB_KEY}"}
        options = {"base_path": f"{bucket.name}/base", "endpoint_url": bucket.endpoint, **more}
        return {
            "storage_provider": {"type": "s3", "options": options},
            "credentials_provider": {"type": "S3Credentials", "options": keys},
        }

    profiles = {"lab": profile(), "unusual": profile(signature_version="s3v4")}
    (tmp_path / "msc.json").write_text(
        json.dumps({"profiles": profiles, "path_mapping": {"s3://mapped/": "msc://lab/"}})
    )
    variables = buckets.s3_variables("http://127.0.0.1:1") | {"AWS_SECRET_ACCESS_KEY": "not the profile's"}
    variables |= {"MSC_CONFIG": str(tmp_path / "msc.json"), "LAB_KEY": buckets.SECRET_KEY}
    assert on_ranks(save_and_load, 1, url, variables, has_extra) == [backend]
    assert "base/1/.metadata" in bucket.listing()
