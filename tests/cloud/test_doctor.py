"""`doctor URL` on a real S3 server, with roles that it holds to their policies."""

import pytest

from tests.cloud.test_permissions import assume, statement  # noqa: F401
from tests.support.doctor import checks, report, text

pytestmark = pytest.mark.cloud


@pytest.fixture(autouse=True)
def nothing_is_left(bucket):
    bucket.put("run/theirs", b"kept")
    yield
    assert bucket.listing() == ["run/theirs"] and not bucket.uploads()


@pytest.fixture
def deny(bucket, assume):  # noqa: F811
    def deny(*actions):
        denials = [statement("Deny", f"s3:{action}", f"{bucket.name}*") for action in actions]
        assume(statement("Allow", "s3:*", "*"), *denials)

    return deny


def test_a_role_for_the_runs_objects_alone_is_allowed_everything(bucket, assume):  # noqa: F811
    only_the_run = {"Condition": {"StringLike": {"s3:prefix": ["run/*"]}}}
    assume(
        statement("Allow", "s3:*", f"{bucket.name}/run/*"),
        statement("Allow", "s3:ListBucket", bucket.name, **only_the_run),
        statement("Allow", "s3:ListBucketMultipartUploads", bucket.name),
    )
    found = report(f"{bucket.url}/run")
    assert not checks(found, False) and not found["storage"]["notes"]
    assert checks(found, True) >= {"write", "multipart", "delete", "conditional puts", "save and load"}


@pytest.mark.parametrize(
    ("actions", "refused"),
    [
        (["PutObject"], {"write"}),
        (["PutObject", "DeleteObject"], {"write", "delete"}),
        (["GetObject"], {"read"}),
        (["ListBucket"], {"list"}),
    ],
    ids=str,
)
def test_a_role_that_lacks_what_a_save_needs_fails(bucket, deny, actions, refused):
    deny(*actions)
    found = report(f"{bucket.url}/run", status=1)
    assert checks(found, False) == refused and "lack the permission" in found["failures"][0]


def test_a_role_that_may_not_delete_passes_and_writes_nothing(bucket, deny):
    deny("DeleteObject")
    found = report(f"{bucket.url}/run")
    assert checks(found, False) == {"delete"} and "write" in checks(found, True)
    assert "save and load" in checks(found, None)
    assert "keep frees nothing" in (shown := text(f"{bucket.url}/run")) and "none was tried" in shown


def test_a_server_that_refuses_parts_fails(bucket, proxy):
    proxy.fault = lambda request: request.is_part and (403, "AccessDenied")
    assert checks(report(f"{bucket.url}/run", status=1), False) == {"multipart"}


def test_a_server_without_conditional_puts_loses_the_guard_against_two_jobs(bucket, proxy):
    def is_conditional_put(request):
        return request.method == "PUT" and {"if-match", "if-none-match"} & set(
            map(str.lower, request.headers)
        )

    proxy.fault = lambda request: is_conditional_put(request) and (501, "NotImplemented")
    found = report(f"{bucket.url}/run", "--timeout=30")  # The client repeats a 501 for a share of that.
    assert checks(found, False) == {"conditional puts"} and "save and load" in checks(found, True)


def test_a_bucket_that_does_not_exist_fails(bucket):
    assert "no such bucket" in report(f"{bucket.url}-typo/run", status=1)["failures"][0]
