//! `npud sim cann`

use std::fs;
use std::path::Path;
use std::process::Output;

use tokio::process::Command;

use crate::support::npud;

const PROGRAM: &str = r#"
#include <stddef.h>
#include <stdio.h>
int aclInit(const char *), aclFinalize(void), aclrtSetDevice(int), aclrtResetDevice(int);
int aclrtMalloc(void **, size_t, int), aclrtFree(void *);
int aclrtMemcpy(void *, size_t, const void *, size_t, int);
int main(void) {
  void *memory;
  char text[6] = "";
  int failed = aclInit(NULL) || aclrtSetDevice(0) || aclrtMalloc(&memory, 6, 0) ||
               aclrtMemcpy(memory, 6, "hello", 6, 1) || aclrtMemcpy(text, 6, memory, 6, 2) ||
               aclrtFree(memory) || aclrtResetDevice(0) || aclFinalize();
  puts(text);
  return failed;
}
"#;

async fn write_cann(folder: &Path) -> Output {
    npud().args(["sim", "cann", "-o"]).arg(folder).output().await.unwrap()
}

#[tokio::test]
async fn a_c_program_links_against_the_folder_and_runs() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    for _ in 0..2 {
        assert!(write_cann(&path("new/cann")).await.status.success());
    }
    fs::write(path("main.c"), PROGRAM).unwrap();
    let mut compile = Command::new("cc");
    compile.args(["main.c", "-Lnew/cann/lib64", "-lascendcl", "-lruntime", "-lnnopbase"]);
    assert!(compile.current_dir(&folder).status().await.unwrap().success());
    fs::rename(path("new/cann"), path("moved")).unwrap();
    let mut program = Command::new(path("a.out"));
    let output = program.env("LD_LIBRARY_PATH", path("moved/lib64")).output().await.unwrap();
    assert!(output.status.success() && output.stdout == b"hello\n", "{output:?}");
}

#[tokio::test]
async fn the_folder_also_serves_as_cann_8_5() {
    let folder = tempfile::tempdir().unwrap();
    assert!(write_cann(folder.path()).await.status.success());
    let mut selftest = npud();
    selftest.args(["selftest", "--only", "ids,ipc-size", "--cann-dir"]).arg(folder.path());
    let output = selftest.env("NPUD_SIM_CANN", "8.5").output().await.unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{output:?}");
    assert!(text.lines().any(|it| it.contains("ipc-size") && it.contains("unsupported")), "{text}");
}

#[tokio::test]
async fn a_folder_with_another_cann_is_left_as_it_is() {
    let folder = tempfile::tempdir().unwrap();
    let libraries = folder.path().join("lib64");
    fs::create_dir(&libraries).unwrap();
    fs::write(libraries.join("libruntime.so"), "the vendor's").unwrap();
    let output = write_cann(folder.path()).await;
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && complaint.contains("libruntime.so exists"), "{complaint}");
    assert_eq!(fs::read_dir(&libraries).unwrap().count(), 1);
    assert_eq!(fs::read(libraries.join("libruntime.so")).unwrap(), b"the vendor's");
}
