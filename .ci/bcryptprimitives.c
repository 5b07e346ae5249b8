// Rust's standard library takes its random numbers from this function, which Wine 8 lacks.
#include <windows.h>

#include <ntsecapi.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE *data, SIZE_T count) {
    return RtlGenRandom(data, (ULONG)count);
}
