cmake_minimum_required(VERSION 3.19)
project(moonpost VERSION 0.2.0 LANGUAGES C CXX)

option(MOONPOST_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(MOONPOST_WERROR "Treat compiler warnings as errors" OFF)
option(MOONPOST_FUZZ "Build moonpost-fuzz, which takes clang; it implies the sanitizers" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "The kind of build" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
# bindings/json/parse.cpp is the only C++. It uses nothing of the C++ library, so that is not linked.
set(CMAKE_CXX_STANDARD 11)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_LINKER_PREFERENCE 0)
set(CMAKE_CXX_IMPLICIT_LINK_LIBRARIES "")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

add_compile_definitions(_GNU_SOURCE MOONPOST_VERSION="${PROJECT_VERSION}")
add_compile_options(-Wall -Wextra -Wshadow $<$<BOOL:${MOONPOST_WERROR}>:-Werror>)
add_compile_options($<$<COMPILE_LANGUAGE:C>:-Wstrict-prototypes> "$<$<COMPILE_LANGUAGE:CXX>:-fno-exceptions;-fno-rtti>")
if(MOONPOST_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()
if(MOONPOST_SANITIZE OR MOONPOST_FUZZ)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
pkg_search_module(LUA REQUIRED IMPORTED_TARGET lua5.4 lua-5.4 lua54 lua>=5.4)
pkg_check_modules(NATIVE REQUIRED IMPORTED_TARGET librabbitmq RapidJSON libcurl libcrypto zlib glib-2.0>=2.68)
pkg_check_modules(HOST REQUIRED IMPORTED_TARGET hiredis libssl libmicrohttpd)
find_library(EV_LIBRARY ev REQUIRED)
find_path(EV_INCLUDE_DIR ev.h PATH_SUFFIXES libev REQUIRED)

include_directories(${PROJECT_SOURCE_DIR})
include_directories(SYSTEM ${LUA_INCLUDE_DIRS} ${EV_INCLUDE_DIR})

# The functions that do no I/O. They take Lua from whichever program loads them.
add_library(moonpost_pure OBJECT
  runtime/buffer.c
  runtime/budget.c
  runtime/watchdog.c
  bindings/amqp/guard.c
  bindings/amqp/properties.c
  bindings/amqp/records.c
  bindings/amqp/table.c
  bindings/crypto/crypto.c
  bindings/system/bytes.c
  bindings/system/convert.c
  bindings/system/traceparent.c
  bindings/json/decode.c
  bindings/json/encode.c
  bindings/json/parse.cpp
  bindings/json/utf8.c
  bindings/http/text.c
  bindings/native.c
  bindings/otlp/otlp.c
  bindings/shared/object.c
  bindings/system/zone.c
  bindings/http/url.c
  bindings/shared/value.c
)
target_link_libraries(moonpost_pure PUBLIC PkgConfig::NATIVE Threads::Threads m rt)

# Everything else but `main`.
add_library(moonpost_host OBJECT
  runtime/log.c
  runtime/loop.c
  runtime/memory.c
  runtime/paths.c
  runtime/resolver.c
  runtime/slab.c
  runtime/socket.c
  runtime/state.c
  runtime/thread.c
  runtime/tls.c
  bindings/admin/admin.c
  bindings/admin/server.c
  bindings/amqp/amqp.c
  bindings/amqp/frames.c
  bindings/amqp/methods.c
  bindings/system/files.c
  bindings/http/curl.c
  bindings/host.c
  bindings/http/http.c
  bindings/http/multi.c
  bindings/http/stream.c
  bindings/mail/mail.c
  bindings/system/process.c
  bindings/redis/redis.c
  bindings/system/resolver.c
  bindings/shared/socket.c
  bindings/sql/sql.c
  bindings/sql/result.c
  bindings/system/system.c
)
target_link_libraries(moonpost_host PUBLIC moonpost_pure PkgConfig::HOST ${EV_LIBRARY})

# Lua is about a twentieth faster from its archive. The program then exports it, for C modules such as busted's.
option(MOONPOST_STATIC_LUA "Link Lua into the program if its static library is installed" ON)
find_library(LUA_ARCHIVE lib${LUA_MODULE_NAME}.a PATHS ${LUA_LIBDIR})
if(MOONPOST_STATIC_LUA AND LUA_ARCHIVE)
  set(CMAKE_ENABLE_EXPORTS ON)
  target_link_libraries(moonpost_host PUBLIC -Wl,--whole-archive,${LUA_ARCHIVE},--no-whole-archive m ${CMAKE_DL_LIBS})
else()
  target_link_libraries(moonpost_host PUBLIC PkgConfig::LUA)
endif()

# Each SQL driver is built if its library is there.
option(MOONPOST_POSTGRES "Build the PostgreSQL driver if libpq is installed" ON)
option(MOONPOST_MYSQL "Build the MySQL and MariaDB driver if libmariadb is installed" ON)
function(add_sql_driver switch library)
  if(${switch})
    pkg_check_modules(${switch}_LIBRARY IMPORTED_TARGET ${library})
  endif()
  if(${switch} AND ${switch}_LIBRARY_FOUND)
    target_sources(moonpost_host PRIVATE ${ARGN})
    set_property(SOURCE bindings/sql/sql.c APPEND PROPERTY COMPILE_DEFINITIONS ${switch})
    target_link_libraries(moonpost_host PUBLIC PkgConfig::${switch}_LIBRARY)
  endif()
endfunction()
add_sql_driver(MOONPOST_POSTGRES libpq bindings/sql/postgres.c)
add_sql_driver(MOONPOST_MYSQL libmariadb bindings/sql/mysql.c bindings/sql/mysql_calls.c)

add_executable(moonpost runtime/main.c)
target_link_libraries(moonpost PRIVATE moonpost_host moonpost_pure)

add_library(native MODULE)
target_link_libraries(native PRIVATE moonpost_pure)
set_target_properties(native PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY lib/moonpost)
# The watchdog's signal handler must outlive the Lua state that loaded the module.
target_link_options(native PRIVATE LINKER:-z,nodelete)

# For the specs: the host with allocations that can be made to fail.
add_executable(moonpost-starved spec/host/starved.c spec/fuzz/frames.c)
target_link_libraries(moonpost-starved PRIVATE moonpost_host moonpost_pure)
target_link_options(moonpost-starved PRIVATE LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc)

if(MOONPOST_FUZZ)
  add_executable(moonpost-fuzz spec/fuzz/fuzz.c spec/fuzz/frames.c)
  target_link_libraries(moonpost-fuzz PRIVATE moonpost_host moonpost_pure)
  target_link_options(moonpost-fuzz PRIVATE -fsanitize=fuzzer)
endif()

# The program finds its scripts beside itself, so it holds no path and can be moved once installed.
if(NOT EXISTS ${PROJECT_BINARY_DIR}/scripts/moonpost)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/scripts ${PROJECT_BINARY_DIR}/scripts SYMBOLIC)
endif()

include(runtime/package/package.cmake)
