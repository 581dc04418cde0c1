/* libnpud: npud's C library, for programs that have their own CANN. */

#ifndef NPUD_H
#define NPUD_H

#ifdef __cplusplus
extern "C" {
#endif

/* The library's release, such as "0.1.0". */
const char *npud_version(void);

#ifdef __cplusplus
}
#endif

#endif
