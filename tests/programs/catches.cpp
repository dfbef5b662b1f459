// Calls a function with a callback that throws 42, and returns what was caught.
extern "C" int catch_through(void (*function)(void (*)())) {
  try {
    function([] { throw 42; });
  } catch (int thrown) {
    return thrown;
  }
  return 0;
}
