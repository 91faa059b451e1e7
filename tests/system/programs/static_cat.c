/* Copies its input, and is linked so that nothing can be preloaded into it. */
#include <stdio.h>

int main(void)
{
    for (int byte; (byte = getchar()) != EOF;)
        putchar(byte);
    return 0;
}
