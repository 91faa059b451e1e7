executable('without_io_uring', 'without_io_uring.c')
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
