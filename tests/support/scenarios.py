"""Indexes written as TOML: `[packages.NAME]` has one key for each version, whose value holds a Release's fields."""

from tests.support.packages import Release

_TAGS = {
    "linux": "py3-none-manylinux_2_17_x86_64",
    "new-linux": "py3-none-manylinux_2_28_x86_64",
    "arm": "py3-none-manylinux_2_28_aarch64",
    "windows": "py3-none-win_amd64",
    "mac": "py3-none-macosx_11_0_arm64",
}


def releases(packages):
    """A key may list several versions, between spaces. `tags` takes the short names above."""
    for name, versions in packages.items():
        for listed, fields in versions.items():
            fields = {key.replace("-", "_"): value for key, value in fields.items()}
            if "tags" in fields:
                fields["tags"] = [_TAGS.get(tag, tag) for tag in fields["tags"]]
            yield from (Release(name, version, **fields) for version in listed.split())
