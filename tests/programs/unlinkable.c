// Linking this file fails, so a program that has it runs only if linking is lazy.
void defined_nowhere(void);

void unlinkable(void) { defined_nowhere(); }
