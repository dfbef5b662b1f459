// A library that never finishes loading, or unloading: STAGE is constructor or destructor.

__attribute__((STAGE)) static void spin(void) {
  while (1) {
  }
}
