"""Concurrent work in a guest with more CPUs than the host need have. Nothing here is timed."""

from harness.host import MIB

CPUS = 8


def test_eight_cpus_share_files_and_folders(lab, guest):
    image = lab.image(128 * MIB, garbage=True)
    guest.run(
        image,
        f"""
        mount_volume /dev/ng0n1 -o cache_size=8M
        churn() {{
            for turn in 1 2 3 4 5; do
                mkdir -p $mnt/folder$turn
                head -c 70000 /dev/zero >$mnt/folder$turn/$1
                sync $mnt/folder$turn/$1
                mv $mnt/folder$turn/$1 $mnt/last
            done
        }}
        churn a & first=$!
        churn b & second=$!
        fio --directory=$mnt --thread --numjobs={CPUS // 2} --rw=randwrite --bs=16k --size=2M \\
            --verify=crc32c --verify_fatal=1 --verify_state_save=0 --output=fio.log \\
            --name=direct --filename=shared --offset_increment=2M --direct=1 --loops=2 \\
            --name=buffered --fsync=16
        wait $first
        wait $second
        unmount_volume
        """,
        cpus=CPUS,
        parallel=True,
    )
    assert guest.json("stats.json")["workers"] == CPUS
    image.assert_clean()
