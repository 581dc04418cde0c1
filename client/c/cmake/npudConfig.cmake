# Defines the target npud::npud. This file is in LIBDIR/cmake/npud.

# The real path is needed where /lib is a link to /usr/lib.
get_filename_component(_npud_libdir "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
get_filename_component(_npud_libdir "${_npud_libdir}/../.." ABSOLUTE)
# LIBDIR is one or two folders below the prefix.
get_filename_component(_npud_include "${_npud_libdir}/../include" ABSOLUTE)
if(NOT EXISTS "${_npud_include}/npud.h")
  get_filename_component(_npud_include "${_npud_libdir}/../../include" ABSOLUTE)
endif()

if(NOT EXISTS "${_npud_include}/npud.h" OR NOT EXISTS "${_npud_libdir}/libnpud.so.1")
  set(npud_FOUND FALSE)
  set(npud_NOT_FOUND_MESSAGE "${_npud_include}/npud.h or ${_npud_libdir}/libnpud.so.1 is missing")
elseif(NOT TARGET npud::npud)
  add_library(npud::npud SHARED IMPORTED)
  set_target_properties(npud::npud PROPERTIES
    IMPORTED_LOCATION "${_npud_libdir}/libnpud.so.1"
    IMPORTED_SONAME libnpud.so.1
    INTERFACE_INCLUDE_DIRECTORIES "${_npud_include}")
endif()

unset(_npud_libdir)
unset(_npud_include)
