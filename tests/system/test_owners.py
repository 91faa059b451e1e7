"""An owner or a mode that is only shown must not reach the disk."""

import ctypes
import os
import shutil
import stat

import pytest

from harness.host import NOBODY, run
from harness.sandbox import AS_NOBODY

AT_FDCWD, EXCHANGE = -100, 2
IN_NAMESPACE = (f"{AS_NOBODY} unshare --map-root-user --mount", "fakeroot")
SHOWN_AS_ROOTS = (AS_NOBODY, "fakeroot,uid=0,gid=0")
WAYS = {
    "namespace": IN_NAMESPACE,
    "shown-as-roots": SHOWN_AS_ROOTS,
    "singularity": (AS_NOBODY, f"uid={NOBODY},gid={NOBODY}"),
    "by-root": ("", "uid=4321,gid=4321"),
}
# Linux lets only a file's owner set an ACL, which is how cp, sed and install set a mode.
WAYS_AS_OWNER = {name: way for name, way in WAYS.items() if way != SHOWN_AS_ROOTS}
EVERY_WAY = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
UNDER_FAKEROOT = pytest.mark.parametrize(
    "way", [IN_NAMESPACE, SHOWN_AS_ROOTS], ids=["namespace", "shown-as-roots"]
)
# Each turns the "a" in $f into "b".
EDITS = {
    "sed": "sed -i s/a/b/ $f",
    "sed-backup": "sed -i.bak s/a/b/ $f",
    "busybox-sed": "busybox sed -i s/a/b/ $f",
    "perl": "perl -pi -e s/a/b/ $f",
    "vim-rename": "vim -es -u NONE -i NONE '+set backup bkc=no bsk=' +s/a/b/ +wq $f",
    "vim-copy": "vim -es -u NONE -i NONE '+set backup bkc=yes bsk=' +s/a/b/ +wq $f",
    "copy-and-move": "cp -a $f $f.new; echo b >$f.new; mv $f.new $f",
    "reference": "echo b >$f.new; chown --reference=$f $f.new; chmod --reference=$f $f.new; "
    "mv $f.new $f",
    "in-place": "echo b >$f; chown --reference=$f $f; chmod --reference=$f $f",
    "rsync": "cp -a $f $f.new; echo b >$f.new; rsync -aI $f.new $f",
    "tar": "tar c $f | sed 's/\\x00a$/\\x00b/' >archive; tar xpf archive --same-owner",
    "install": "echo b >new; install -m $(stat -c '%a -o %u -g %g' $f) new $f",
}


@pytest.fixture
def edit(lab, sandbox):
    """Runs a script on a mount of `files`, and tells how Linux then sees each name."""

    def run_script(way, files, script):
        wrapper, options = way
        source = lab.new_folder("tree")
        for name, (uid, gid, mode) in files.items():
            path = source / name
            path.parent.mkdir(exist_ok=True)
            if name.endswith("/"):
                path.mkdir()
            else:
                path.write_text("a\n")
            os.chown(path, uid, gid)
            path.chmod(mode)
        image = sandbox.take(lab.image(mke2fs=["-d", source]))
        steps = f"umask 022\naiosfs -o {options} image mnt\n{script}\naiosctl umount mnt"
        sandbox.run(steps, wrapper=wrapper)
        image.assert_clean()
        with lab.kernel(image, "ro") as root:
            found = {str(path.relative_to(root)): path.lstat() for path in root.rglob("*")}
        return {
            name: (status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode))
            for name, status in found.items()
        }

    return run_script


@pytest.mark.parametrize(
    "way",
    [*WAYS_AS_OWNER.values(), ("", "umask=022"), ("", "fakeroot,uid=7,gid=7,umask=022")],
    ids=[*WAYS_AS_OWNER, "umask", "all-three"],
)
def test_an_edited_file_keeps_its_owner_and_mode(edit, way):
    files = dict.fromkeys(EDITS, (1000, 42, 0o640))
    script = "\n".join(f"f=mnt/{name}; {how}; grep -qx b $f" for name, how in EDITS.items())
    after = edit(way, files, script)
    if "umask" in way[1]:
        # These choose a private mode first, and what they do next changes nothing.
        files |= {"install": (1000, 42, 0o600), "rsync": (1000, 42, 0o700)}
    assert {name: after[name] for name in files} == files


def test_a_chown_to_root_does_not_decide_who_owns_a_replacement(edit):
    names = ["sed", "perl", "vim-rename", "reference", "in-place", "tar"]
    script = "\n".join(f"f=mnt/{name}; {EDITS[name]}; grep -qx b $f" for name in names)
    after = edit(SHOWN_AS_ROOTS, dict.fromkeys(names, (1000, 42, 0o640)), script)
    assert {after[name][:2] for name in names} == {(1000, 42)}


def test_an_exchange_is_a_replacement(lab):
    mount = lab.mount(lab.image(), "uid=7,gid=7")
    old, new = mount.root / "old", mount.root / "new"
    old.touch()
    os.chown(old, 1000, 42)
    new.touch()
    assert ctypes.CDLL(None).renameat2(AT_FDCWD, bytes(old), AT_FDCWD, bytes(new), EXCHANGE) == 0
    mount.unmount()
    assert [mount.source.inode_field(name, "Group") for name in ("old", "new")] == ["42", "42"]


def test_a_true_owner_that_is_also_the_shown_one_is_kept(edit):
    files = {"file": (4321, 4321, 0o644)}
    assert edit(WAYS["by-root"], files, "sed -i s/a/b/ mnt/file")["file"] == files["file"]


@EVERY_WAY
def test_a_moved_file_keeps_its_own_owner(edit, way):
    files = {"roots": (0, 0, 0o644), "others": (5, 6, 0o644)}
    files |= dict.fromkeys(["first", "second"], (1000, 42, 0o640))
    after = edit(way, files, "mv mnt/roots mnt/first; mv mnt/others mnt/second")
    assert (after["first"], after["second"]) == (files["roots"], files["others"])


def test_a_new_file_is_its_creators(edit):
    script = """
        cp -a mnt/old mnt/copy
        touch mnt/referred; chown --reference=mnt/old mnt/referred
        rm mnt/old; touch mnt/old
    """
    after = edit(WAYS["by-root"], {"old": (1000, 42, 0o644)}, script)
    assert [after[name] for name in ("copy", "referred", "old")] == [(0, 0, 0o644)] * 3


def test_a_failed_rename_changes_no_owner(edit):
    files = {"full/": (1000, 42, 0o755), "full/file": (0, 0, 0o644)}
    after = edit(IN_NAMESPACE, files, "mkdir mnt/new; denied mv -T mnt/new mnt/full")
    assert after["new"] == (0, 0, 0o755)


@UNDER_FAKEROOT
def test_useradd(edit, way):
    secret = ["etc/shadow", "etc/shadow-", "etc/gshadow"]
    files = dict.fromkeys(secret, (0, 42, 0o640))
    files |= dict.fromkeys(["etc/passwd", "etc/group"], (0, 0, 0o644))
    script = """
        truncate -s 0 mnt/etc/*
        useradd --prefix $PWD/mnt -l -M alice
        grep -q alice mnt/etc/shadow
    """
    if way == IN_NAMESPACE:
        script += "useradd --root $PWD/mnt -l -M bob; grep -q bob mnt/etc/shadow"
    after = edit(way, files, script)
    assert {name: after[name] for name in files} == files


@EVERY_WAY
@pytest.mark.parametrize("tool", [(0, 42, 0o2755), (1000, 0, 0o4755)], ids=["gid", "uid"])
def test_no_copy_is_set_id_to_a_stand_in(edit, way, tool):
    files = {"from/tool": tool, "from/folder/": (0, 42, 0o2775), "existing": (0, 0, 0o755)}
    script = """
        cd mnt
        denied cp -a from/tool cp
        denied cp -a from/folder folder
        denied cp -p from/tool existing
        denied rsync -a from/tool rsync
        denied install -m $(stat -c %a from/tool) from/tool install
        denied sh -c 'tar c from/tool | tar xp --same-owner --transform s/from.tool/tar/'
        touch chmod; denied chmod --reference=from/tool chmod
        busybox cp -a from/tool busybox 2>&1 | grep -q 'not permitted' || [[ ! -e busybox ]]
        cd ..
    """
    after = edit(way, files, script)
    assert {name for name, (_, _, mode) in after.items() if mode & 0o6000} == {
        "from/tool",
        "from/folder",
    }


@pytest.mark.parametrize("way", WAYS_AS_OWNER.values(), ids=WAYS_AS_OWNER)
def test_an_edited_program_stays_set_id_to_its_true_owner(edit, way):
    names = ["sed", "vim-rename", "in-place", "tar", "install"]
    files = dict.fromkeys(names, (1000, 42, 0o6755))
    script = "\n".join(f"f=mnt/{name}; {EDITS[name]} || true" for name in names)
    # A write by an ordinary user clears the bits, as it does anywhere.
    after = edit(way, files, script + "\nchmod 6755 mnt/in-place")
    assert {name: after[name] for name in files} == files


@UNDER_FAKEROOT
def test_a_deliberate_chown_to_root(edit, way):
    files = {"tool": (0, 42, 0o2755), "upgraded": (1000, 1000, 0o755), "kept": (1000, 0, 0o755)}
    script = """
        ls -l mnt
        for name in mnt/new mnt/next; do touch $name; chown 0:0 $name; chmod 4755 $name; done
        mv mnt/next mnt/upgraded
        chown 0:0 mnt/kept; denied chmod 4755 mnt/kept
    """
    after = edit(way, files, script)
    assert after["new"] == (0, 0, 0o4755)
    assert after["upgraded"] == (0, 1000, 0o4755)
    assert after["kept"] == files["kept"]


def test_a_chown_to_another_id_is_taken_at_its_word(edit):
    files = {"tool": (1000, 42, 0o6755), "old": (1000, 42, 0o644), "replaced": (1000, 42, 0o644)}
    script = """
        ls -l mnt
        chown 0:0 mnt/old; chmod 6755 mnt/old
        touch mnt/new; chown 5 mnt/new; mv mnt/new mnt/replaced
    """
    after = edit((AS_NOBODY, "fakeroot,uid=7,gid=7"), files, script)
    assert (after["old"], after["replaced"]) == ((0, 0, 0o6755), (5, 42, 0o644))


def test_chmod_under_umask(edit):
    files = dict.fromkeys(["relative", "acl", "narrowed"], (0, 0, 0o640))
    script = """
        denied chmod g+w mnt/relative
        denied setfacl -m u:5:r mnt/acl
        chmod 600 mnt/narrowed
        touch mnt/new; chmod 750 mnt/new
    """
    after = edit(("", "umask=022"), files, script)
    assert [after[name][2] for name in (*files, "new")] == [0o640, 0o640, 0o600, 0o750]


def test_a_replacement_keeps_its_capabilities(lab):
    mount = lab.mount(lab.image(), "uid=7,gid=7")
    old, new = mount.root / "old", mount.root / "new"
    old.touch()
    os.chown(old, 1000, 42)
    shutil.copy("/bin/true", new)
    run("setcap", "cap_net_raw=p", new)
    new.rename(old)
    mount.unmount()
    with lab.kernel(mount.source, "ro") as root:
        assert (root / "old").stat().st_gid == 42
        assert "cap_net_raw" in run("getcap", root / "old").stdout


@pytest.mark.parametrize("overlay", ["fuse-overlayfs -f", "mount -t overlay -o userxattr overlay"])
def test_copy_up_into_an_overlay_whose_owner_is_hidden(edit, overlay):
    files = dict.fromkeys(["upper/", "work/"], (1000, 1000, 0o755))
    files["upper/shadow"] = (0, 42, 0o640)
    script = f"""
        mkdir -p lower/folder merged
        echo a >lower/folder/su; chmod 4755 lower/folder/su
        {overlay} -o lowerdir=lower,upperdir=mnt/upper,workdir=mnt/work merged &
        until mountpoint -q merged; do sleep 0.02; done
        touch merged/folder/su
        sed -i s/a/b/ merged/shadow
        chown 0:0 merged
        umount merged
        wait
    """
    after = edit(IN_NAMESPACE, files, script)
    # The kernel's overlay sets the owner after the mode, which on FUSE clears the set-id bits.
    assert after["upper/folder/su"] == (0, 0, 0o4755 if "fuse" in overlay else 0o755)
    assert (after["upper"], after["upper/shadow"]) == (files["upper/"], files["upper/shadow"])


def test_new_owner_is_stored_with_every_new_file(lab, sandbox):
    image = sandbox.take(lab.image())
    script = """
        aiosfs image mnt -o new_owner=7:70000
        findmnt -no OPTIONS mnt | grep -q nosuid,nodev
        mkdir mnt/folder mnt/shared
        touch mnt/folder/file mnt/given
        ln -s file mnt/folder/link
        mkfifo mnt/folder/pipe
        chown 3:4 mnt/given mnt/shared
        chmod g+s mnt/shared
        touch mnt/shared/file mnt/mine
        chown nobody mnt/mine
        install -m 4750 /bin/true mnt/folder/program
        ln mnt/folder/program mnt/folder/twin
        sed -i s/a/b/ mnt/given
        mkdir -m 1777 mnt/sticky
        touch mnt/sticky/file
        rm mnt/sticky/file
        aiosctl umount mnt
    """
    sandbox.run(script)
    with lab.kernel(image, "ro") as root:
        found = {
            str(path.relative_to(root)): (path.lstat().st_uid, path.lstat().st_gid)
            for path in root.rglob("*")
        }
    assert {found[f"folder{name}"] for name in ("", "/file", "/link", "/pipe", "/twin")} == {
        (7, 70000)
    }
    assert (found["given"], found["shared/file"]) == ((3, 4), (7, 4))
    assert found["mine"] == (65534, 70000)


@pytest.mark.parametrize(
    "value", ["", "0", "root:root", "0:", ":0", "0:0:0", "-1:0", "0:4294967295"]
)
def test_a_bad_new_owner_is_refused(lab, value):
    assert "UID:GID" in lab.refusal(lab.image(), "-o", f"new_owner={value}", status=1)
