# cmake -S examples/c -B build -D CANN=TOOLKIT && cmake --build build
cmake_minimum_required(VERSION 3.16)
project(npud_examples C CXX)

set(CANN "$ENV{ASCEND_HOME_PATH}" CACHE PATH "CANN's toolkit, or a folder from `npud sim cann`")
find_package(npud 0.1 REQUIRED)
find_library(ASCENDCL ascendcl HINTS "${CANN}/lib64")
find_path(ACL_INCLUDE acl/acl.h HINTS "${CANN}/include" PATHS "${PROJECT_SOURCE_DIR}/stand-in")

add_executable(engine engine.c)
target_include_directories(engine PRIVATE "${ACL_INCLUDE}")
target_link_libraries(engine PRIVATE npud::npud "${ASCENDCL}")

add_executable(tensors tensors.cpp)
target_link_libraries(tensors PRIVATE npud::npud)
