bin_dir = get_option('prefix') / get_option('bindir')

# mount(8) and umount(8) look nowhere but in /sbin.
helper_dir = get_option('helper_dir')
if helper_dir == ''
  helper_dir = get_option('prefix') in ['/usr', '/usr/local'] ? '/sbin' : get_option('sbindir')
endif
foreach name : ['fsck.fuse.aiosfs', 'mount.fuse.aiosfs', 'umount.fuse.aiosfs']
  configure_file(
    input: name + '.in',
    output: name,
    configuration: {'BIN_DIR': bin_dir},
    install_dir: helper_dir,
    install_mode: 'rwxr-xr-x',
  )
  # They look a helper up by the type that is mounted, which differs for a block device.
  install_symlink(name.replace('.fuse.', '.fuseblk.'), pointing_to: name, install_dir: helper_dir)
endforeach

install_symlink(
  'fuse2fs',
  pointing_to: bin_dir / 'aiosfs',
  install_dir: get_option('libexecdir') / 'aiosfs',
)
install_man(
  'man/aiosctl.1',
  'man/aiosfs-compare.1',
  'man/aiosfs-run.1',
  'man/aiosfs.1',
  'man/fsck.fuse.aiosfs.8',
  'man/mount.fuse.aiosfs.8',
  'man/umount.fuse.aiosfs.8',
)
foreach name : ['aiosctl', 'aiosfs', 'aiosfs-compare', 'aiosfs-run']
  install_data(
    'completion.bash',
    rename: name,
    install_dir: get_option('datadir') / 'bash-completion/completions',
  )
endforeach
install_data('60-aiosfs-nvme.rules', install_dir: get_option('datadir') / 'doc/aiosfs/examples')
