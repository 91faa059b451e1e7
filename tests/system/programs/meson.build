executable('without_io_uring', 'without_io_uring.c')
# It is preloaded ahead of any sanitizer's runtime.
shared_module('offset_shim', 'offset_shim.c', override_options: ['b_sanitize=none'])
foreach name : ['interrupted_reader', 'racing_dup2']
  executable(
    name,
    name + '.c',
    dependencies: dependency('threads'),
    override_options: ['b_sanitize=none'],
  )
endforeach
executable('static_cat', 'static_cat.c', link_args: '-static', override_options: ['b_sanitize=none'])
