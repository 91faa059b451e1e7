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
  'device_errors',
  'lane_history',
  'lbio',
  'one_write',
  'pace',
  'read_path',
  'readahead',
  'safety',
  'sched',
  'spin',
  'stress',
]
  program = executable('test_' + name, 'test_@0@.c'.format(name), dependencies: support)
  test(name, program, env: test_environment, timeout: 120)
endforeach

lane_choice = executable(
  'test_lane_choice',
  'test_lane_choice.c',
  '../../tools/run/choice.c',
  dependencies: support,
  include_directories: '../../tools/run',
)
test('lane_choice', lane_choice)

executable('nvme_slots', 'nvme_slots.c', dependencies: support)
executable('planted_race', 'planted_race.c', dependencies: support)
