use std::fs::Permissions;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use super::*;
use crate::{Progress, sha256_hex};

const SHA256: &str = Release::CURRENT.sha256;

fn install(dir: &Path, url: &str, sha256: &str, progress: Progress) -> Result<Firecracker> {
    Release { sha256, ..Release::CURRENT }.install_from(url, dir, progress)
}

/// A release archive in which each program's content is its name.
fn archive(programs: &[&str]) -> Vec<u8> {
    let gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    let mut tar = tar::Builder::new(gzip);
    for program in programs {
        let mut header = tar::Header::new_gnu();
        header.set_size(program.len() as u64);
        let path = format!("release-v{0}-x86_64/{program}-v{0}-x86_64", Release::CURRENT.version);
        tar.append_data(&mut header, path, program.as_bytes()).unwrap();
    }
    tar.into_inner().unwrap().finish().unwrap()
}

/// Answers one request on loopback, and returns the URL.
fn serve(status: &str, stated_length: usize, body: &[u8]) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/release.tgz", listener.local_addr().unwrap());
    let head = format!("HTTP/1.1 {status}\r\ncontent-length: {stated_length}\r\n\r\n");
    let response = [head.as_bytes(), body].concat();
    std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
        stream.write_all(&response).unwrap();
    });
    url
}

fn assert_refused(url: &str, sha256: &str, cause: &str) {
    let dir = tempfile::tempdir().unwrap();
    let error = format!("{:#}", install(dir.path(), url, sha256, &|_| {}).unwrap_err());
    assert!(error.contains(cause), "{error}");
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
}

fn executable(path: PathBuf) -> PathBuf {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, "").unwrap();
    fs::set_permissions(&path, Permissions::from_mode(0o755)).unwrap();
    path
}

#[test]
fn a_release_with_the_right_hash_is_installed_once_and_found_later() {
    let dir = tempfile::tempdir().unwrap();
    let body = archive(&["seccompiler-bin", "jailer", "firecracker"]);
    let (url, sha256) = (serve("200 OK", body.len(), &body), sha256_hex(&body));

    let installed = install(dir.path(), &url, &sha256, &|_| {}).unwrap();
    assert_eq!(fs::read(&installed.binary).unwrap(), b"firecracker");
    assert_eq!(fs::read(&installed.jailer).unwrap(), b"jailer");
    assert_eq!(install(dir.path(), &url, &sha256, &|step| panic!("{step}")).unwrap(), installed);
    assert_eq!(Release::CURRENT.installed(dir.path()), Some(installed));
}

#[test]
fn a_wrong_hash_installs_nothing() {
    let body = archive(&["firecracker", "jailer"]);
    assert_refused(&serve("200 OK", body.len(), &body), SHA256, "the download's SHA-256 is");
}

#[test]
fn a_download_that_is_cut_off_installs_nothing() {
    let body = archive(&["firecracker", "jailer"]);
    assert_refused(&serve("200 OK", body.len(), &body[..40]), &sha256_hex(&body), "cut off");
}

#[test]
fn a_missing_release_installs_nothing() {
    assert_refused(&serve("404 Not Found", 0, b""), SHA256, "404 Not Found");
}

#[test]
fn an_archive_without_the_jailer_installs_nothing() {
    let body = archive(&["firecracker"]);
    assert_refused(&serve("200 OK", body.len(), &body), &sha256_hex(&body), "holds no jailer");
}

#[test]
fn a_jailer_is_found_with_the_same_suffix_before_path() {
    let dir = tempfile::tempdir().unwrap();
    let [binary, jailer, on_path] = ["own/firecracker-v2-x86_64", "own/jailer-v2-x86_64", "jailer"]
        .map(|name| executable(dir.path().join(name)));
    let found = Firecracker::with_jailer(&binary, || Some(on_path)).unwrap();
    assert_eq!(found, Firecracker { binary, jailer });
}

#[test]
fn a_named_program_must_exist_and_have_a_jailer() {
    let dir = tempfile::tempdir().unwrap();
    let named = dir.path().join("firecracker");
    let error = || Firecracker::with_jailer(&named, || None).unwrap_err().to_string();
    assert!(error().contains("is not an executable file"));
    executable(named.clone());
    assert!(error().contains("has no jailer"));
}

#[test]
fn a_kept_firecracker_outlives_its_original() {
    let dir = tempfile::tempdir().unwrap();
    let (bin, guest) = (dir.path().join("bin"), dir.path().join("guest"));
    for name in ["firecracker", "jailer"] {
        executable(bin.join(name));
    }
    Firecracker::in_folder(&bin).unwrap().keep(&guest, "1.16.2").unwrap();
    fs::remove_dir_all(bin).unwrap();
    let [kept] = Firecracker::all_in(&guest).try_into().unwrap();
    kept.keep(&guest, "1.16.2").unwrap();
    assert_eq!(Firecracker::all_in(&guest), [kept]);
}
