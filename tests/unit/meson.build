cmocka = dependency('cmocka', include_type: 'system')
support = declare_dependency(
  dependencies: [core, cmocka],
  include_directories: '.',
  link_with: static_library(
    'support',
    'support/image.c',
    'support/mounted.c',
    'support/syncer.c',
    'support/task.c',
    'support/test_device.c',
    dependencies: [core, cmocka],
  ),
)

test_environment = environment()
test_environment.append('PATH', '/usr/sbin', '/sbin')

foreach name : [
  'commit',
  'data_path',
  'device_errors',
  'dirty_limit',
  'first_writes',
  'ghosts',
  'huge_link',
  'lbio',
  'nvme',
  'one_write',
  'other_writers',
  'outgoing',
  'read_path',
  'readahead',
  'rest',
  'safety',
  'sched',
  'spin',
  'stress',
  'unlogged',
]
  program = executable('test_' + name, 'test_@0@.c'.format(name), dependencies: support)
  test(name, program, env: test_environment, timeout: 120)
endforeach

lane_choice = executable(
  'test_lane_choice',
  'test_lane_choice.c',
  '../../src/lane/client/choice.c',
  '../../src/lane/client/waiting.c',
  dependencies: support,
  include_directories: '../../src/lane/client',
)
test('lane_choice', lane_choice)

ring_entries = executable(
  'test_ring_entries',
  'test_ring_entries.c',
  '../../src/fuse/transport_ring.c',
  c_args: '-Dring_prepare=hand_to_test',
  dependencies: [support, fuse, mount],
)
test('ring_entries', ring_entries)

executable('nvme_slots', 'nvme_slots.c', dependencies: support)
executable('planted_race', 'planted_race.c', dependencies: support)
