wrapped = []
foreach name : [
  'blocks_free',
  'device_flush',
  'device_is_flushed',
  'fiber_sleep',
  'jbd2_commit_encode',
  'jbd2_revoke_encode',
  'journal_data_is_live',
  'journal_forget_data',
  'journal_order_data',
  'journal_read_data',
  'monotonic_ns',
  'random_u32',
]
  wrapped += '-Wl,--wrap=' + name
endforeach

# It mounts with the kernel, so the system tests run it.
executable(
  'power_cut',
  'cut.c',
  'hooks.c',
  'kernel.c',
  'main.c',
  'verify.c',
  'workload.c',
  dependencies: support,
  link_args: wrapped,
)
