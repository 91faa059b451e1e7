fuzz_link_args = []
foreach name : [
  'crc32_big_endian',
  'crc32c',
  'crc32c_without_field',
  'fiber_sleep',
  'monotonic_ns',
  'page_alloc',
  'random_u32',
  'superblock_parse',
]
  fuzz_link_args += '-Wl,--wrap=' + name
endforeach

# Only the filesystem's own branches should guide the fuzzer.
unguided = get_option('fuzzer') ? ['-fno-sanitize-coverage=inline-8bit-counters,pc-table'] : []

# fuzzer.c is in every build, so that the linters see it.
trials = static_library(
  'trials',
  'base.c',
  'drive.c',
  'exercise.c',
  'fast_log.c',
  'features.c',
  'fuzzer.c',
  'hooks.c',
  'input.c',
  'log.c',
  'patch.c',
  'survey.c',
  'trial.c',
  c_args: unguided,
  dependencies: support,
)

executable(
  'replay',
  'replay.c',
  c_args: unguided,
  dependencies: support,
  link_whole: trials,
  link_args: fuzz_link_args,
)

if get_option('fuzzer')
  executable(
    'fuzzer',
    dependencies: support,
    link_whole: trials,
    link_args: fuzz_link_args + '-fsanitize=fuzzer',
  )
endif
