/* cmocka, with what it needs first. Its assertions may be used only on the test's own fiber. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#define assert_ok(result) assert_int_equal((result), 0)
