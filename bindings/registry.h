// The host's bindings. `MP_BINDING(name)` makes `host.name` the value that `int mp_open_name(lua_State *)` returns.
//
// To add one, write bindings/name/name.c (system/resolver.c is a small example), add a line here and one in
// CMakeLists.txt. The opener may run more than once in a process. This file is included once for each use of the list.

MP_BINDING(admin)
MP_BINDING(amqp)
MP_BINDING(files)
MP_BINDING(process)
MP_BINDING(redis)
MP_BINDING(http)
MP_BINDING(mail)
MP_BINDING(resolver)
MP_BINDING(sql)
MP_BINDING(system)
