lane_library_dir = get_option('libdir') / 'aiosfs'

# No sanitizer's runtime can be loaded into a program that was built without it.
shared_library(
  'aiosfs-lane',
  'choice.c',
  'join.c',
  'lanes.c',
  'tokens.c',
  'preload.c',
  'process.c',
  'read.c',
  '../../base/util.c',
  '../../sched/spin.c',
  include_directories: includes,
  c_args: '-ffunction-sections',
  link_args: ['-Wl,--gc-sections', '-Wl,-z,now'],
  gnu_symbol_visibility: 'hidden',
  override_options: ['b_sanitize=none'],
  install: true,
  install_dir: lane_library_dir,
)
