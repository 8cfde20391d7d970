# Makes find_package(GTest) succeed: with an installed copy, or else from sources, Debian's or downloaded.

find_package(GTest QUIET)
if(NOT GTest_FOUND)
  include(FetchContent)
  set(BUILD_GMOCK OFF)
  set(INSTALL_GTEST OFF)
  # A cross build cannot use the installed copy, but can use its sources.
  if(NOT FETCHCONTENT_SOURCE_DIR_GTEST AND EXISTS /usr/src/googletest/CMakeLists.txt)
    set(FETCHCONTENT_SOURCE_DIR_GTEST /usr/src/googletest)
  endif()
  FetchContent_Declare(GTest
    URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
    URL_HASH SHA256=7b42b4d6ed48810c5362c265a17faebe90dc2373c885e5216439d37927f02926
    SYSTEM OVERRIDE_FIND_PACKAGE)
endif()
