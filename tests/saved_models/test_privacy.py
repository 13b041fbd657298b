"""A merged copy shows nobody more than its source does: its modes, and the links it follows."""

import errno
import os
import re
import struct

import pytest

from tests.saved_models import exports
from tests.saved_models.serving import Server, files

DATA = "variables/variables.data-00000-of-00001"


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def public(copied):
    """A copy of an export that all may read."""

    def make(export=exports.line, name="src"):
        source = copied(export, name)
        for path in (source, *source.rglob("*")):
            path.chmod(0o755 if path.is_dir() else 0o644)
        return source

    return make


def modes(top):
    return {str(x.relative_to(top)): x.stat().st_mode & 0o777 for x in (top, *top.rglob("*"))}


def test_each_file_has_its_sources_mode_within_the_umask(public, merged):
    source = public()
    for name, mode in {DATA: 0o640, "saved_model.pb": 0o600, "assets": 0o750}.items():
        (source / name).chmod(mode)
    assert modes(merged(source, "--noverify")[0]) == modes(source)
    os.umask(0o077)
    assert set(modes(merged(source, "--noverify", name="narrow")[0]).values()) == {0o600, 0o700}


def test_what_a_private_directory_protected_stays_private(public, merged, tmp_path):
    private = tmp_path / "private"
    source = public(name="private/src")
    private.chmod(0o700)
    assert set(modes(merged(source, "--noverify")[0]).values()) == {0o600, 0o700}
    assert modes(merged(source, "--noverify", name="private/dst")[0]) == modes(source)

    linked = public()
    (linked / DATA).symlink_to((linked / DATA).rename(private / "weights"))
    path, _ = merged(linked, "--noverify", name="from_link")
    assert modes(path) == {**modes(linked), DATA: 0o600}


def test_another_group_does_not_get_the_groups_rights(public, merged):
    source = public()
    ours = source.stat().st_gid
    others = {ours + 1} if os.geteuid() == 0 else set(os.getgroups()) - {ours}
    if not others:
        pytest.skip("this user is in one group")
    os.chown(source / DATA, -1, min(others))
    (source / DATA).chmod(0o640)
    assert modes(merged(source, "--noverify")[0]) == {**modes(source), DATA: 0o600}


@pytest.mark.skipif(not hasattr(os, "setxattr"), reason="needs Linux's access lists")
def test_an_access_list_is_not_widened_to_the_group(public, merged):
    source = public()
    # Tag, rights and id: the owner, one other user, the group, the mask, and everyone else.
    entries = [(1, 6, -1), (2, 4, os.getuid() + 1), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    access_list = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *x) for x in entries)
    try:
        os.setxattr(source / DATA, "system.posix_acl_access", access_list)
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        pytest.skip("this file system has no access lists")
    assert modes(source)[DATA] == 0o640
    assert modes(merged(source, "--noverify")[0])[DATA] == 0o600


@pytest.mark.parametrize("linked", ["files", "directories"])
def test_links_out_are_followed_only_to_what_the_model_uses(public, merged, tmp_path, linked):
    cache, source = public(exports.stateful, "cache"), tmp_path / "src"
    strays = {"secret", "assets/secret", "variables/secret", "saved_model.pbtxt"}
    strays.add("variables/variables.data-00003-of-00009")
    for name in strays:
        (cache / name).write_text("no part of the model")
    source.mkdir()
    for path in sorted(cache.rglob("*") if linked == "files" else cache.iterdir()):
        link = source / path.relative_to(cache)
        link.mkdir() if linked == "files" and path.is_dir() else link.symlink_to(path)

    path, out = merged(source, "--noverify")
    warm_up = "assets.extra/tf_serving_warmup_requests"
    assert files(path).keys() == files(cache).keys() - strays - {warm_up}
    listed = set(re.findall(r"\n  (\S+): ", out.split("Left out:")[1]))
    assert listed == strays | {warm_up if linked == "files" else "assets.extra"}
    assert not any(x.is_symlink() for x in path.rglob("*"))
    assert Server(path)(x=["two", "1"]) == {"y": [130.5, 20.5]}


def test_links_within_the_model_and_what_is_no_file(public, merged, refused, tmp_path):
    source = public()
    (source / "notes").write_text("mine")
    (source / "alias").symlink_to("notes")
    (source / "broken").symlink_to("nowhere")
    (source / "endless").symlink_to("endless")
    (source / "up").symlink_to("..")
    os.mkfifo(source / "pipe")
    path, out = merged(source, "--noverify")
    assert files(path)["alias"] == b"mine"
    for name in ("broken", "endless", "pipe", "up"):
        assert f"\n  {name}: " in out
        assert not os.path.lexists(path / name)

    (source / "loop").symlink_to(source)
    assert "leads to a directory that holds it" in refused("merge", source, tmp_path / "other")
    assert sorted(os.listdir(tmp_path)) == ["dst", "src"]
