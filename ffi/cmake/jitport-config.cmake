# For find_package(jitport). Paths are relative to this file, so the prefix may be moved.
#
#   jitport::jitport  the shared library; in a freestanding prefix, the archive
#   jitport::static   the archive

if(TARGET jitport::jitport)
  return()
endif()

get_filename_component(_jitport_prefix "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
get_filename_component(_jitport_prefix "${_jitport_prefix}/../../.." ABSOLUTE)

add_library(jitport::static STATIC IMPORTED)
set_target_properties(jitport::static PROPERTIES
  IMPORTED_LOCATION "${_jitport_prefix}/lib/libjitport_ffi.a"
  INTERFACE_INCLUDE_DIRECTORIES "${_jitport_prefix}/include")

if("@freestanding@")
  set_target_properties(jitport::static PROPERTIES
    INTERFACE_COMPILE_DEFINITIONS JITPORT_FREESTANDING)
  add_library(jitport::jitport INTERFACE IMPORTED)
  set_target_properties(jitport::jitport PROPERTIES INTERFACE_LINK_LIBRARIES jitport::static)
else()
  string(REPLACE " " ";" _jitport_flags "@private_flags@")
  set_target_properties(jitport::static PROPERTIES INTERFACE_LINK_LIBRARIES "${_jitport_flags}")
  add_library(jitport::jitport SHARED IMPORTED)
  set_target_properties(jitport::jitport PROPERTIES
    IMPORTED_LOCATION "${_jitport_prefix}/lib/libjitport_ffi.so.@version@"
    IMPORTED_SONAME "libjitport_ffi.so.@major@"
    INTERFACE_INCLUDE_DIRECTORIES "${_jitport_prefix}/include")
endif()

unset(_jitport_flags)
unset(_jitport_prefix)
