lane_library_dir = get_option('libdir') / 'aiosfs'
lane_client_sources = files(
  'brief_open.c',
  'choice.c',
  'descriptors.c',
  'hidden_ring.c',
  'hold.c',
  'image_mark.c',
  'mounts.c',
  'nodes.c',
  'preload.c',
  'process.c',
  'queue.c',
  'read.c',
  'repeats.c',
  'source.c',
  'waiting.c',
  '../../base/util.c',
  '../../lbio_uring/transfer.c',
  '../../sched/spin.c',
)

# No sanitizer's runtime can be loaded into a program that was built without it.
lane_library = {
  'include_directories': includes,
  'dependencies': liburing.partial_dependency(compile_args: true, includes: true),
  'link_args': ['-Wl,--gc-sections', '-Wl,-z,now'],
  'gnu_symbol_visibility': 'hidden',
  'override_options': ['b_sanitize=none'],
}
shared_library(
  'aiosfs-lane',
  lane_client_sources,
  kwargs: lane_library,
  c_args: '-ffunction-sections',
  install: true,
  install_dir: lane_library_dir,
)
