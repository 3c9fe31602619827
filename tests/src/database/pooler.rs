//! PgBouncer before a test's database.

use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::process::{Child, Command, Stdio};

use tempfile::NamedTempFile;

use super::server_of;
use crate::until;

/// It ends when dropped.
pub struct Pooler {
    pub url: String,
    child: Child,
    _settings: NamedTempFile,
}

impl Pooler {
    /// In `session` or `transaction` mode. Its servers take turns, so none is lent twice running.
    pub fn before(url: &str, mode: &str) -> Self {
        let (server, settings) = (server_of(url), NamedTempFile::new().unwrap());
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let text = format!(
            "[databases]\n* = host={} user=test\n[pgbouncer]\nlisten_addr = 127.0.0.1\n\
             listen_port = {}\nunix_socket_dir =\nauth_type = any\npool_mode = {mode}\n\
             server_round_robin = 1\n",
            server.replace(':', " port="),
            address.port()
        );
        std::fs::write(&settings, text).unwrap();
        let mut command = Command::new("pgbouncer");
        // Debian puts it in sbin, and it refuses to run as root.
        command.env("PATH", std::env::var("PATH").unwrap() + ":/usr/sbin");
        if settings.as_file().metadata().unwrap().uid() == 0 {
            command.args(["--user", "nobody"]);
        }
        let child = command.arg(settings.path()).stderr(Stdio::null()).spawn().expect("PgBouncer");
        let url = url.replace(server, &address.to_string());
        let pooler = Self { url, child, _settings: settings };
        until("PgBouncer listens", || TcpStream::connect(address).is_ok());
        pooler
    }
}

impl Drop for Pooler {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
