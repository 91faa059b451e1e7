"""tools/check-layers can fail."""

import pytest

from harness.host import PROJECT, run


@pytest.mark.parametrize(
    ("name", "header", "complaint"),
    [
        ("src/fs/a.c", '"base/log.h"', None),
        ("src/fs/a.c", '"fs/fs.h"', None),
        ("src/base/a.c", "<sys/queue.h>", None),
        ("src/fuse/a.c", "<fuse_lowlevel.h>", None),
        ("tests/unit/a.c", '"fs/fs.h"', None),
        ("src/cache/a.h", '"journal/journal.h"', "cache may not depend on journal"),
        ("src/cache/a.c", "<journal/journal.h>", "cache may not depend on journal"),
        ("src/cache/a.c", '"../journal/journal.h"', "without .."),
        ("src/fs/a.c", "<fuse3/fuse_lowlevel.h>", "only src/fuse"),
        ("cmd/aiosctl/a.c", "<fuse.h>", "only src/fuse"),
        ("src/fuse/a.c", '"inode/inode.h"', "only through fs/fs.h"),
        ("cmd/aiosfs/a.c", '"fs/internal.h"', "only through fs/fs.h"),
        ("src/fs/fs.h", '"file/file.h"', "what lies behind it"),
        ("src/misc/a.c", "<stdio.h>", "no layer"),
    ],
)
def test_an_include(tmp_path, name, header, complaint):
    source = tmp_path / name
    source.parent.mkdir(parents=True)
    source.write_text(f"#include {header}\n")
    result = run(PROJECT / "tools/check-layers", tmp_path, check=False)
    assert result.returncode == (1 if complaint else 0)
    assert complaint in result.stderr if complaint else result.stderr == ""
