# Runs during installation: writes the files that the installed program prints, and the unit, which names its path.

get_filename_component(prefix "${CMAKE_INSTALL_PREFIX}" ABSOLUTE)
set(PROGRAM "${prefix}/bin/moonpost")

macro(prepare path)
  set(target "$ENV{DESTDIR}${prefix}/${path}")
  message(STATUS "Installing: ${target}")
  get_filename_component(folder "${prefix}/${path}" DIRECTORY)
  file(INSTALL DESTINATION "${folder}" TYPE DIRECTORY FILES "") # This adds DESTDIR by itself.
  list(APPEND CMAKE_INSTALL_MANIFEST_FILES "${prefix}/${path}")
endmacro()

macro(publish)
  file(CHMOD "${target}" PERMISSIONS OWNER_READ OWNER_WRITE GROUP_READ WORLD_READ)
endmacro()

macro(print_to file)
  execute_process(COMMAND "$ENV{DESTDIR}${PROGRAM}" ${ARGN} OUTPUT_FILE "${file}" COMMAND_ERROR_IS_FATAL ANY)
endmacro()

macro(install_completion shell path)
  prepare(${path})
  print_to("${target}" completion ${shell})
  publish()
endmacro()

install_completion(bash share/bash-completion/completions/moonpost)
install_completion(fish share/fish/vendor_completions.d/moonpost.fish)
# Debian's zsh looks in the first under /usr, and every zsh in the second elsewhere.
if(prefix STREQUAL "/usr" AND EXISTS /etc/debian_version)
  install_completion(zsh share/zsh/vendor-completions/_moonpost)
else()
  install_completion(zsh share/zsh/site-functions/_moonpost)
endif()

prepare(share/man/man1/moonpost.1.gz)
set(page "$ENV{DESTDIR}${folder}/moonpost.1")
print_to("${page}" manual)
file(ARCHIVE_CREATE OUTPUT "${target}" PATHS "${page}" FORMAT raw COMPRESSION GZip)
file(REMOVE "${page}")
publish()

prepare(lib/systemd/system/moonpost@.service)
configure_file("${CMAKE_CURRENT_LIST_DIR}/moonpost@.service.in" "${target}" @ONLY)
publish()
