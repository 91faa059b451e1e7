executable('without_io_uring', 'without_io_uring.c')
# It is preloaded ahead of any sanitizer's runtime.
shared_module('offset_shim', 'offset_shim.c', override_options: ['b_sanitize=none'])
