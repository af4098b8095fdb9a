"""Roles with few rights, servers that lack a request, and a private certificate authority."""

import pytest

from megatron_plugin import FastCkptConfig, FastLoadStrategy, save_and_time
from megatron_plugin.errors import LoadError, SaveError
from megatron_plugin.mcore.bucket_access import check_saving_to
from megatron_plugin.stores import store_at
from megatron_plugin.stores.objects import lease
from megatron_plugin.timing.reporter import reporter
from tests.support.proxy import Proxy, self_signed
from tests.support.sharded import load_like, model, whole
from tests.support.tensors import assert_same_bits
from tests.support.trainer import Trainer

pytestmark = pytest.mark.cloud


@pytest.fixture
def assume(bucket, monkeypatch):
    def assume(*statements):
        for name, value in bucket.role(*statements).items():
            monkeypatch.setenv(name, value)

    return assume


def statement(effect, action, resource, **more):
    return {"Effect": effect, "Action": [action], "Resource": [f"arn:aws:s3:::{resource}"], **more}


def steps_in(bucket):
    return sorted(key.split("/")[1] for key in bucket.listing("run/") if key.endswith("/.metadata"))


def test_a_role_that_may_not_delete_saves_and_hears_that_keep_frees_nothing(
    bucket, assume, one_rank, caplog, monkeypatch
):
    assume(statement("Allow", "s3:*", "*"), statement("Deny", "s3:DeleteObject", f"{bucket.name}/*"))
    monkeypatch.setattr(lease, "LEASE_S", 3000)  # waiting for a lock that was left would fail the test
    trainer = Trainer(f"{bucket.url}/run", keep=1, timeout=60)
    for step in (1, 2, 3):
        trainer.save(step, step)
    assert trainer.resume() == 3 and trainer.resume(step=1) == 1
    assert caplog.text.count("`keep` frees nothing") == 1
    assert not [key for key in bucket.listing() if "deleting" in key]
    (store := store_at(f"{bucket.url}/run")).write("a", b"a")
    store.rename("a", "b")
    assert bucket.get("run/b") == b"a"


@pytest.mark.parametrize("refusal", [(501, "NotImplemented"), (400, "MalformedXML")], ids=lambda r: r[1])
def test_a_server_without_bulk_deletion_gets_single_ones(bucket, proxy, one_rank, refusal):
    proxy.fault = lambda request: request.method == "POST" and "?delete" in request.path and refusal
    trainer = Trainer(f"{bucket.url}/run", keep=1, timeout=60)
    for step in (1, 2):
        trainer.save(step, step)
    assert trainer.resume() == 2
    assert not [key for key in bucket.listing() if "iter_0000001" in key or ".fast-ckpt" in key]


@pytest.mark.parametrize("lists_all", [False, True], ids=["lists the run", "lists the bucket"])
def test_a_policy_on_the_runs_objects_alone_is_enough(bucket, assume, one_rank, lists_all):
    only_the_run = {} if lists_all else {"Condition": {"StringLike": {"s3:prefix": ["run/*"]}}}
    assume(
        statement("Allow", "s3:*", f"{bucket.name}/run/*"),
        statement("Allow", "s3:ListBucket", bucket.name, **only_the_run),
    )
    url = f"{bucket.url}/run"
    assert not store_at(url).exists("")
    trainer = Trainer(url, keep=1)
    assert trainer.resume() is None
    for step in (1, 2):
        trainer.save(step, step)
    assert store_at(url).exists("") and trainer.resume() == 2 and steps_in(bucket) == ["iter_0000002"]


def test_a_file_that_may_not_be_read_is_not_taken_for_missing(bucket, assume):
    bucket.put("run/tracker", b"1")
    assume(statement("Allow", "s3:*", "*"), statement("Deny", "s3:GetObject", f"{bucket.name}/*"))
    assert store_at(f"{bucket.url}/run/tracker").exists("")


@pytest.mark.parametrize(
    ("is_refused", "message"),
    [
        (lambda r: r.is_part or (r.method == "GET" and "?" not in r.path), "in parts.*kms:Decrypt"),
        (lambda r: r.method == "GET" and "?" not in r.path, "cannot read there"),
    ],
    ids=["no kms:Decrypt", "no reads"],
)
def test_what_a_save_or_a_load_would_be_refused_is_refused_at_start_up(bucket, proxy, is_refused, message):
    proxy.fault = lambda request: is_refused(request) and (403, "AccessDenied")
    with pytest.raises(SaveError, match=message):
        check_saving_to(f"{bucket.url}/run", FastCkptConfig(), writes_shards=True)
    assert not bucket.listing() and not bucket.uploads()


def test_a_bucket_with_object_lock_takes_parts_with_checksums(bucket, proxy, one_rank, monkeypatch):
    bucket.client.create_bucket(Bucket=(name := f"{bucket.name}-locked"), ObjectLockEnabledForBucket=True)
    rule = {"DefaultRetention": {"Mode": "GOVERNANCE", "Days": 1}}
    bucket.client.put_object_lock_configuration(
        Bucket=name, ObjectLockConfiguration={"ObjectLockEnabled": "Enabled", "Rule": rule}
    )
    # S3 insists on a checksum there, and MinIO does not.
    proxy.fault = lambda r: r.method == "PUT" and "x-amz-checksum-sha256" not in r.headers and 400
    monkeypatch.setenv("AWS_CHECKSUM_ALGORITHM", "sha256")
    save_and_time(whole(state := model(1, 24_000)), f"s3://{name}/1", step=1)
    reporter.flush()
    assert_same_bits(load_like(state, f"s3://{name}/1", FastLoadStrategy()), state)


def test_a_profile_names_the_certificate_authority(bucket, tmp_path, monkeypatch):
    tls, certificate = self_signed(tmp_path)
    (tmp_path / "config").write_text(f"[default]\nca_bundle = {certificate}\n")
    monkeypatch.delenv("AWS_CA_BUNDLE", raising=False)
    with Proxy(bucket.endpoint, tls=tls) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        with pytest.raises(LoadError, match="connect"):
            store_at(bucket.url, 30).size("note")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        store_at(bucket.url, 30).write("note", b"here")
    assert bucket.get("note") == b"here"
