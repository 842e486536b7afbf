# What is installed, and the Debian package of it. runtime/paths.c knows the first three places.

install(TARGETS moonpost DESTINATION bin)
install(TARGETS native DESTINATION lib/lua/5.4/moonpost)
install(DIRECTORY scripts/ DESTINATION share/lua/5.4)
install(DIRECTORY docs examples DESTINATION share/doc/moonpost PATTERN .moonpost EXCLUDE)
install(FILES README.md DESTINATION share/doc/moonpost OPTIONAL)
install(SCRIPT ${CMAKE_CURRENT_LIST_DIR}/generate.cmake)

set(CPACK_GENERATOR DEB)
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_PACKAGE_CONTACT "The Moonpost maintainers")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "reliable messaging on RabbitMQ and Redis, with handlers in Lua")
set(CPACK_PACKAGE_DESCRIPTION "Moonpost runs message handlers that can be reloaded live and tested with busted.
It sees to the outbox, confirms, duplicates, retries and failed messages.")
set(CPACK_STRIP_FILES ON)
# With DESTDIR, the unit gets the program's final path and not the staged one.
set(CPACK_SET_DESTDIR ON)
set(CPACK_INSTALL_PREFIX /usr)
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
  OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION net)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS "lua-argparse (>= 0.7), tzdata")
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "lua-busted, lua5.4, rabbitmq-server, redis-server, ca-certificates")
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA ${CMAKE_CURRENT_LIST_DIR}/postinst ${CMAKE_CURRENT_LIST_DIR}/prerm)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
include(CPack)
