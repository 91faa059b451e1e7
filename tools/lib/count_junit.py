"""Print how many tests of a JUnit report passed, failed and were skipped."""

import sys
from pathlib import Path
from xml.etree import ElementTree


def count(report: Path) -> tuple[int, int, int]:
    # pytest lists a test twice when both it and its teardown fail.
    marks: dict[tuple[str, str], set[str]] = {}
    for case in ElementTree.parse(report).iter("testcase"):
        name = (case.get("classname", ""), case.get("name", ""))
        marks.setdefault(name, set()).update(child.tag for child in case)
    passed = failed = skipped = 0
    for tags in marks.values():
        if tags & {"failure", "error"}:
            failed += 1
        elif "skipped" in tags:
            skipped += 1
        else:
            passed += 1
    return passed, failed, skipped


if __name__ == "__main__":
    try:
        print(*count(Path(sys.argv[1])))
    except (OSError, ElementTree.ParseError) as error:
        sys.exit(f"no usable test report in {sys.argv[1]}: {error}")
