# Docker's default profile forbids io_uring.
foreach name, calls : {'io_uring': ['io_uring_setup', 'io_uring_register'], 'splice': ['splice', 'splice']}
  executable(
    'without_' + name,
    'without_calls.c',
    c_args: ['-DFIRST_CALL=SYS_' + calls[0], '-DLAST_CALL=SYS_' + calls[1]],
  )
endforeach
# It is preloaded ahead of any sanitizer's runtime.
shared_module('offset_shim', 'offset_shim.c', override_options: ['b_sanitize=none'])
foreach name : ['interrupted_reader', 'swapped_reader']
  executable(
    name,
    name + '.c',
    dependencies: dependency('threads'),
    export_dynamic: true,
    override_options: ['b_sanitize=none'],
  )
endforeach
executable('static_cat', 'static_cat.c', link_args: '-static', override_options: ['b_sanitize=none'])
