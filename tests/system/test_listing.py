"""Directory offsets fit a 32-bit program, and resume a listing exactly where hashes collide."""

import itertools
import os
import random

import pytest

from harness import samples
from harness.calls import opened, read_entries
from harness.host import MIB, run

DOTS = [".", ".."]
# Room for one colliding name, so that every entry ends a reply.
ONE_ENTRY = 96


def colliding_names(stem, chunks):
    """Return 4**chunks names with one TEA hash: it cannot see two top bits flipped together."""
    spellings = [
        (half, bytes([half[0] ^ 0x80, *half[1:4], half[4] ^ 0x80, *half[5:]]))
        for half in [stem.encode().ljust(8, b"n")] * (2 * chunks)
    ]
    return [os.fsdecode(b"".join(halves)) for halves in itertools.product(*spellings)]


def crowded_names():
    """The largest family spans many leaves, and many replies."""
    names = [f"plain-{number}" for number in range(300)] + colliding_names("many", 4)
    for number in range(40):
        names += colliding_names(f"few{number}", 1)
    return names


def tea_image(lab, features=None):
    image = lab.image(block=1024, features=features)
    image.debugfs("ssv def_hash_version tea", "ssv hash_seed null", write=True)
    return image


def entries_of(fd, buffer_bytes):
    while entries := read_entries(fd, buffer_bytes):
        assert all(0 < cookie < 2**31 for _, cookie in entries)
        yield from entries


def listing_of(folder, buffer_bytes=32768):
    with opened(folder, os.O_RDONLY) as fd:
        return list(entries_of(fd, buffer_bytes))


def assert_lists_exactly(listing, names):
    assert sorted(name for name, _ in listing) == sorted([*DOTS, *names])
    assert len({cookie for _, cookie in listing}) == len(listing)


@pytest.fixture(params=["indexed", "one block", "linear", "inline", "inline without index"])
def filled(request, lab):
    """A mount, and the names that the kernel has put in its folder."""
    features, names = {
        "indexed": (None, crowded_names()),
        "one block": (None, ["a", "b", *colliding_names("few", 2)]),
        "linear": ("^dir_index", crowded_names()),
        "inline": ("inline_data", ["a", *colliding_names("few", 1)[:3]]),
        "inline without index": ("inline_data,^dir_index", list("abcdefgh")),
    }[request.param]
    image = tea_image(lab, features)
    with lab.kernel(image) as root:
        samples.create_all(root / "folder", names)
    is_inline = bool(int(image.inode_field("folder", "Flags"), 16) & 0x10000000)
    assert is_inline == request.param.startswith("inline")
    if request.param == "indexed":
        # This is how debugfs marks a leaf that continues the hash of the one before.
        assert (
            "(**)"
            in run("sh", "-c", f"debugfs -R 'htree folder' {image} | grep -a '^Entry'").stdout
        )
    return lab.mount(image), names


def test_every_name_is_listed_once_whatever_the_buffer(filled):
    mount, names = filled
    listing = listing_of(mount.root / "folder")
    assert_lists_exactly(listing, names)
    assert listing_of(mount.root / "folder", ONE_ENTRY) == listing


@pytest.mark.parametrize("remounts", [False, True], ids=["same mount", "next mount"])
def test_every_offset_resumes_after_its_name(filled, remounts):
    mount, _ = filled
    listing = listing_of(mount.root / "folder")
    if remounts:
        mount.remount()
    places = list(enumerate([0, *(cookie for _, cookie in listing)]))
    random.Random(1).shuffle(places)
    with opened(mount.root / "folder", os.O_RDONLY) as fd:
        for index, cookie in places:
            os.lseek(fd, cookie, os.SEEK_SET)
            assert read_entries(fd, ONE_ENTRY)[:1] == listing[index : index + 1]


def test_removing_each_name_as_it_is_listed_misses_none(lab, filled):
    mount, _ = filled
    with opened(mount.root / "folder", os.O_RDONLY) as fd:
        for name, _ in entries_of(fd, ONE_ENTRY):
            if name not in DOTS:
                (mount.root / "folder" / name).unlink()
    assert os.listdir(mount.root / "folder") == []
    lab.verify(mount)


def test_names_that_stay_are_listed_once_while_others_come_and_go(lab, filled):
    mount, names = filled
    folder = mount.root / "folder"
    staying, passing = names[::2], names[1::2]
    rng = random.Random(1)
    seen = []
    with opened(folder, os.O_RDONLY) as fd:
        for name, _ in entries_of(fd, ONE_ENTRY):
            seen.append(name)
            for other in rng.sample(passing, 2):
                if (folder / other).exists():
                    (folder / other).unlink()
                else:
                    samples.create_all(folder, [other])
            if len(seen) % 50 == 1:
                assert set(staying) <= set(os.listdir(folder))
    assert sorted(name for name in seen if name not in passing) == sorted([*DOTS, *staying])
    lab.verify(mount)


def test_a_name_is_not_repeated_when_others_with_its_hash_arrive(lab):
    mount = lab.mount(tea_image(lab))
    family = colliding_names("few", 4)
    for number, first in enumerate((family[0], family[100], family[-1])):
        folder = mount.root / str(number)
        samples.create_all(folder, [first])
        with opened(folder, os.O_RDONLY) as fd:
            entries = entries_of(fd, ONE_ENTRY)
            assert first in (name for name, _ in entries)
            samples.create_all(folder, [name for name in family if name != first])
            assert first not in (name for name, _ in entries)


def test_offsets_outlive_the_memory_that_is_kept_for_collisions(lab):
    """That holds 16,384 names."""
    image = tea_image(lab)
    names = [name for number in range(70) for name in colliding_names(f"many{number}", 4)]
    with lab.kernel(image) as root:
        samples.create_all(root / "folder", names[:1])
        for name in names[1:]:
            os.link(root / "folder" / names[0], root / "folder" / name)
    mount = lab.mount(image, "ro")
    listing = listing_of(mount.root / "folder")
    assert_lists_exactly(listing, names)
    with opened(mount.root / "folder", os.O_RDONLY) as fd:
        os.lseek(fd, listing[100][1], os.SEEK_SET)
        assert read_entries(fd, ONE_ENTRY) == [listing[101]]


def test_a_huge_folder(lab):
    """Among a million ordinary names, hundreds collide."""
    count = 1_000_000 if os.environ.get("AIOSFS_FULL_SIZE") else 20_000
    names = [f"name-{number}" for number in range(count)]
    image = lab.image(256 * MIB)
    with lab.kernel(image) as root:
        (root / "folder").mkdir()
        for number, name in enumerate(names):
            if number % 50_000 == 0:
                (target := root / "folder" / name).touch()
            else:
                os.link(target, f"{root}/folder/{name}")
    mount = lab.mount(image)
    listing = listing_of(mount.root / "folder")
    assert_lists_exactly(listing, names)
    with opened(mount.root / "folder", os.O_RDONLY) as fd:
        # An odd offset lies between two names that collide.
        for index, (name, cookie) in enumerate(listing):
            if cookie % 2 == 1 and name not in DOTS:
                (mount.root / "folder" / name).unlink()
                os.lseek(fd, cookie, os.SEEK_SET)
                assert read_entries(fd, ONE_ENTRY)[0] == listing[index + 1]
