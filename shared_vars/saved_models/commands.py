"""What `shared-vars merge` and `shared-vars inspect` do. Each prints its own report."""

from __future__ import annotations

import json

from shared_vars.rewrite import Mode
from shared_vars.saved_models import inspecting, locating, reading, rewriting, verifying, writing
from shared_vars.saved_models.errors import SavedModelError

_SERVING_ONLY = (
    "The merged model is for serving. It no longer suits TFLite, ONNX or freezing: "
    "convert the source instead."
)


def merge(src: str, dst: str, *, mode: Mode, device_type: str, verify: bool) -> None:
    """Writes a merged copy of the SavedModel at `src` to the new directory `dst`."""
    src, dst = locating.as_text(src), locating.as_text(dst)
    for path in (src, dst):
        if "://" in path:
            raise SavedModelError(f"{path} is not a local path. Merge a local copy of the model.")
    source = reading.read(src)
    writing.check_destination(dst, src, source.directory)
    merged, tag_sets = rewriting.merge_model(source.proto, mode, device_type)
    with writing.staged(merged, source, dst) as copy:
        checks = verifying.verify(source, copy.directory) if verify else []

    for tag_set in tag_sets:
        print(inspecting.summary(tag_set))
    for file in reading.missing_assets(source):
        print(f"The source lists an asset that it does not have: {file}")
    if copy.left_out:
        print("Left out:", *(f"  {path}: {why}" for path, why in copy.left_out.items()), sep="\n")
    if not verify:
        print("The result was not loaded or compared with the source (--noverify).")
    for heading, tried in (("Outputs compared with the source's:", True), ("Not tried:", False)):
        lines = [
            f"  {check.signature}{f' [{check.tags}]' * (len(tag_sets) > 1)}: {check.outcome}"
            for check in checks
            if check.tried is tried
        ]
        if lines:
            print(heading, *lines, sep="\n")
    if any(tag_set.report.changed for tag_set in tag_sets):
        print(f"Wrote {dst}", _SERVING_ONLY, sep="\n")
    else:
        print(f"Wrote {dst}, with the source's graph unchanged.")


def inspect(path: str, *, mode: Mode, device_type: str, as_json: bool) -> None:
    """Shows what `merge` would do to each signature."""
    source = reading.read(path)
    _, tag_sets = rewriting.merge_model(source.proto, mode, device_type)
    if as_json:
        settings = {"path": source.directory, "merge": mode, "device_type": device_type}
        print(json.dumps({**settings, "tag_sets": [*map(inspecting.as_dict, tag_sets)]}, indent=2))
    else:
        print(f"What --merge={mode} --device_type={device_type} would do to {source.directory}")
        print(*map(inspecting.by_signature, tag_sets), sep="\n")
