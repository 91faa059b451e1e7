project(
  'aiosfs',
  'c',
  version: '0.1.0',
  license: 'MIT',
  meson_version: '>= 1.0',
  default_options: ['c_std=gnu11', 'warning_level=2', 'buildtype=debugoptimized'],
)

add_project_arguments(
  '-D_GNU_SOURCE',
  '-D_FILE_OFFSET_BITS=64',
  '-DAIOSFS_VERSION="@0@"'.format(meson.project_version()),
  # Disk blocks are read through structs of many types.
  '-fno-strict-aliasing',
  '-Wshadow',
  '-Wmissing-prototypes',
  '-Wvla',
  language: 'c',
)
if get_option('b_sanitize') != 'none' or get_option('buildtype') == 'debug'
  add_project_arguments('-DAIOSFS_DEBUG', language: 'c')
endif

includes = include_directories('src')
isal = dependency('libisal', include_type: 'system')
libraries = [
  isal,
  dependency('threads'),
  dependency('liburing', version: '>= 2.3', include_type: 'system'),
  # Its pkg-config file would also demand the headers of json-c and OpenSSL.
  meson.get_compiler('c').find_library('nvme', has_headers: 'libnvme.h'),
  dependency('blkid', include_type: 'system'),
  dependency('libbsd', include_type: 'system'),
  dependency('libmd', include_type: 'system'),
  dependency('ext2fs', version: '>= 1.47', include_type: 'system'),
  dependency('e2p', include_type: 'system'),
]

base_sources = files(
  'src/base/bitmap.c',
  'src/base/checksum.c',
  'src/base/counters.c',
  'src/base/log.c',
  'src/base/report.c',
  'src/base/util.c',
)
core_sources = files(
  'src/format/acl.c',
  'src/format/dir_leaf.c',
  'src/format/extent_node.c',
  'src/format/fast_commit.c',
  'src/format/group.c',
  'src/format/htree_node.c',
  'src/format/inode_record.c',
  'src/format/jbd2.c',
  'src/format/locked_name.c',
  'src/format/superblock.c',
  'src/format/xattr_area.c',
  'src/sched/call.c',
  'src/sched/chore.c',
  'src/sched/context.c',
  'src/sched/fiber.c',
  'src/sched/lock.c',
  'src/sched/ring.c',
  'src/sched/spin.c',
  'src/sched/worker.c',
  'src/lbio_uring/backend_file.c',
  'src/lbio_uring/backend_nvme.c',
  'src/lbio_uring/claim.c',
  'src/lbio_uring/device.c',
  'src/lbio_uring/foreign.c',
  'src/lbio_uring/lbio.c',
  'src/lbio_uring/locate.c',
  'src/lbio_uring/open.c',
  'src/lbio_uring/overlay.c',
  'src/lbio_uring/sysfs.c',
  'src/cache/buffer.c',
  'src/cache/index.c',
  'src/cache/pool.c',
  'src/journal/checkpoint.c',
  'src/journal/commit.c',
  'src/journal/data.c',
  'src/journal/fast_commit.c',
  'src/journal/handle.c',
  'src/journal/log.c',
  'src/journal/record.c',
  'src/journal/replay.c',
  'src/journal/unlogged.c',
  'src/alloc/bitmaps.c',
  'src/alloc/blocks.c',
  'src/alloc/discard.c',
  'src/alloc/inodes.c',
  'src/alloc/space.c',
  'src/alloc/volume.c',
  'src/alloc/zones.c',
  'src/extent/edit.c',
  'src/extent/indirect.c',
  'src/extent/map.c',
  'src/extent/path.c',
  'src/extent/preload.c',
  'src/extent/tree.c',
  'src/inode/contents.c',
  'src/inode/delete.c',
  'src/inode/inline.c',
  'src/inode/orphan.c',
  'src/inode/posix_acl.c',
  'src/inode/store.c',
  'src/inode/table.c',
  'src/inode/xattr.c',
  'src/dir/blocks.c',
  'src/dir/dir.c',
  'src/dir/htree.c',
  'src/dir/htree_grow.c',
  'src/dir/inline.c',
  'src/dir/list.c',
  'src/dir/names.c',
  'src/file/flusher.c',
  'src/file/inline.c',
  'src/file/pace.c',
  'src/file/read.c',
  'src/file/readahead.c',
  'src/file/resize.c',
  'src/file/route.c',
  'src/file/sync.c',
  'src/file/write.c',
  'src/file/writeback.c',
  'src/fs/attributes.c',
  'src/fs/create.c',
  'src/fs/fast_commit.c',
  'src/fs/fast_files.c',
  'src/fs/fast_names.c',
  'src/fs/fast_outcome.c',
  'src/fs/fast_ranges.c',
  'src/fs/features.c',
  'src/fs/files.c',
  'src/fs/flags.c',
  'src/fs/housekeeping.c',
  'src/fs/links.c',
  'src/fs/mount.c',
  'src/fs/nodes.c',
  'src/fs/passes.c',
  'src/fs/reclaim.c',
  'src/fs/rename.c',
  'src/fs/superblock.c',
  'src/fs/xattrs.c',
  'src/lane/handover.c',
  'src/lane/history.c',
  'src/lane/lanes.c',
  'src/lane/watcher.c',
)
option_sources = files(
  'src/fuse/mount_options.c',
  'src/fuse/options.c',
  'src/fuse/owners.c',
  'src/fuse/word.c',
)
fuse_sources = files(
  'src/fuse/attribute_cache.c',
  'src/fuse/attribute_handlers.c',
  'src/fuse/auto_unmount.c',
  'src/fuse/daemon.c',
  'src/fuse/file_handlers.c',
  'src/fuse/handlers.c',
  'src/fuse/ioctl_handlers.c',
  'src/fuse/main.c',
  'src/fuse/name_handlers.c',
  'src/fuse/pipes.c',
  'src/fuse/protocol.c',
  'src/fuse/server.c',
  'src/fuse/source.c',
  'src/fuse/stats.c',
  'src/fuse/transport_dev.c',
  'src/fuse/transport_ring.c',
)

base = static_library('base', base_sources, include_directories: includes, dependencies: isal)
core = declare_dependency(
  include_directories: includes,
  dependencies: libraries,
  link_with: [
    static_library('core', core_sources, include_directories: includes, dependencies: libraries),
    base,
  ],
)

fuse = dependency('fuse3', version: '>= 3.14', include_type: 'system')
options = static_library('options', option_sources, dependencies: [core, fuse])
executable('aiosfs', fuse_sources, dependencies: [core, fuse], link_with: options, install: true)
executable(
  'aiosctl',
  'tools/aiosctl/aiosctl.c',
  'tools/aiosctl/probe.c',
  'tools/aiosctl/reach.c',
  'tools/aiosctl/stats.c',
  'tools/aiosctl/umount.c',
  dependencies: [core, fuse],
  link_with: options,
  install: true,
)
subdir('tools/run')
executable(
  'aiosfs-run',
  'tools/run/aiosfs-run.c',
  c_args: [
    '-DLIBRARY_DIR="@0@"'.format(lane_library_dir),
    '-DINSTALLED_LIBRARY_DIR="@0@"'.format(get_option('prefix') / lane_library_dir),
    '-DINSTALLED_BIN_DIR="@0@"'.format(get_option('prefix') / get_option('bindir')),
  ],
  include_directories: includes,
  link_with: base,
  install: true,
)
subdir('packaging')

compare_package_parent = get_option('datadir') / 'aiosfs'
install_subdir(
  'tools/compare/aiosfs_compare',
  install_dir: compare_package_parent,
  exclude_directories: '__pycache__',
)
configure_file(
  input: 'tools/compare/aiosfs-compare.in',
  output: 'aiosfs-compare',
  configuration: {
    'PACKAGE_PARENT': compare_package_parent,
    'PREFIX': get_option('prefix'),
    'SOURCE': meson.project_source_root(),
  },
  install_dir: get_option('bindir'),
)

if get_option('tests')
  subdir('tests/unit')
  subdir('tests/power_cut')
  subdir('tests/fuzz')
  subdir('tests/system/programs')
endif
