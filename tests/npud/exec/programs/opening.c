/* Opens each library that an argument names, and prints whether it is the simulator and how many chips it has. */
#include <dlfcn.h>
#include <stdio.h>

int main(int count, char **arguments) {
    for (int index = 1; index < count; index++) {
        void *library = dlopen(arguments[index], RTLD_NOW);
        unsigned chips = 0;
        if (!library) return puts(dlerror()), 1;
        int (*get_count)(unsigned *) = (int (*)(unsigned *))dlsym(library, "aclrtGetDeviceCount");
        if (get_count(&chips)) return 1;
        printf("%d %u\n", dlsym(library, "npudSimulated") != NULL, chips);
        dlclose(library);
    }
    return 7;
}
