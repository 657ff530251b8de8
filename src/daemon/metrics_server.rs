//! The metrics over HTTP, for Prometheus.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::base::error::{Context, Errno, Result};
use crate::base::quota::{Quota, Users};
use crate::base::task;
use crate::control::Control;

const MOST_CONNECTIONS: u64 = 16;
const LONGEST_REQUEST: usize = 16 << 10;
const TIME_LIMIT: Duration = Duration::from_secs(5);

pub fn listen(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).context(|| format!("--metrics: cannot listen on {address}"))
}

/// For as long as the process lives.
pub fn serve(listener: &TcpListener, control: &Arc<Control>) {
    let connections = Quota::new(MOST_CONNECTIONS, Users::One, "connections", Errno::AGAIN);
    for stream in listener.incoming() {
        match (stream, connections.take(0, 1)) {
            (Ok(stream), Ok(share)) => {
                let control = control.clone();
                task::in_background(move || drop((answer(stream, &control), share)));
            }
            // Descriptors have run out, perhaps.
            (Err(_), _) => std::thread::sleep(Duration::from_millis(100)),
            _ => {}
        }
    }
}

fn answer(mut stream: TcpStream, control: &Control) -> std::io::Result<()> {
    let (deadline, mut bytes, mut len) = (Instant::now() + TIME_LIMIT, vec![0; LONGEST_REQUEST], 0);
    let (status, is_head) = loop {
        stream.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        let count = stream.read(&mut bytes[len..])?;
        len += count;
        let mut headers = [httparse::EMPTY_HEADER; 100];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&bytes[..len]) {
            Ok(httparse::Status::Partial) if count > 0 => {}
            Ok(httparse::Status::Complete(_)) => break (status_for(&request), request.method == Some("HEAD")),
            _ => break ("400 Bad Request", false),
        }
    };
    let body = if status == OK { control.metrics() } else { "GET /metrics has the metrics\n".into() };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: {}\r\n\
         Allow: GET, HEAD\r\nConnection: close\r\n\r\n",
        body.len()
    );
    stream.set_write_timeout(Some(TIME_LIMIT))?;
    stream.write_all((if is_head { head } else { head + &body }).as_bytes())
}

const OK: &str = "200 OK";

fn status_for(request: &httparse::Request) -> &'static str {
    match (request.method, request.path.and_then(|path| path.split('?').next())) {
        (Some("GET" | "HEAD"), Some("/metrics")) => OK,
        (Some("GET" | "HEAD"), _) => "404 Not Found",
        _ => "405 Method Not Allowed",
    }
}
