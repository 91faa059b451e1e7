# Docker's default profile forbids io_uring.
executable(
  'without_io_uring',
  'without_calls.c',
  c_args: ['-DFIRST_CALL=SYS_io_uring_setup', '-DLAST_CALL=SYS_io_uring_register'],
)
# It is preloaded ahead of any sanitizer's runtime.
shared_module('offset_shim', 'offset_shim.c', override_options: ['b_sanitize=none'])
shared_module(
  'lane_without_generations',
  'lane_without_generations.c',
  lane_client_sources,
  kwargs: lane_library + {'link_args': lane_library['link_args'] + '-Wl,--wrap=ticket_is_valid'},
  c_args: '-ffunction-sections',
)
foreach name : [
  'forking_reader',
  'interrupted_reader',
  'lane_load',
  'neighbouring_stores',
  'racing_reader',
  'stalled_reader',
  'swapped_reader',
  'sync_load',
]
  executable(
    name,
    name + '.c',
    dependencies: dependency('threads'),
    export_dynamic: true,
    override_options: ['b_sanitize=none'],
  )
endforeach
executable('static_cat', 'static_cat.c', link_args: '-static', override_options: ['b_sanitize=none'])
executable(
  'aiosfs_lock_census',
  'lock_census.c',
  objects: daemon.extract_all_objects(recursive: false),
  dependencies: [confine, core, fuse, mount],
  link_with: options,
  link_args: '-Wl,--wrap=lock_shared,--wrap=lock_exclusive,--wrap=server_dispatch',
)
executable(
  'aiosfs_escape',
  'escape.c',
  objects: daemon.extract_all_objects(recursive: false),
  dependencies: [confine, core, fuse, mount],
  link_with: options,
  link_args: '-Wl,--wrap=fs_lookup,--wrap=seccomp_init,--wrap=seccomp_load,--wrap=server_stop',
)
executable(
  'without_landlock',
  'without_calls.c',
  c_args: ['-DFIRST_CALL=SYS_landlock_create_ruleset', '-DLAST_CALL=SYS_landlock_restrict_self'],
)
