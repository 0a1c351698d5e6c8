//! One connection: a request and its answer, each under a deadline.

use std::time::Duration;

use axum::{Router, http::StatusCode};
use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use tokio::{
    io::{self, AsyncRead, AsyncWrite, AsyncWriteExt},
    time::timeout,
};

const DEADLINE: Duration = Duration::from_secs(10);
const MAX_HEAD_KIB: usize = 64;
const MAX_HEADERS: usize = 100;

pub(super) async fn run(
    mut reader: impl AsyncRead + Unpin,
    mut writer: impl AsyncWrite + Unpin,
    router: Router,
) {
    let answer = answer(&mut reader, router).await;
    let send = async {
        writer.write_all(&answer).await?;
        writer.shutdown().await?;
        // Closing with bytes unread would reset the connection, and the answer could be lost.
        io::copy(&mut reader, &mut io::sink()).await
    };
    let _ = timeout(DEADLINE, send).await;
}

/// hyper writes to memory, since its own refusals give no reason and have to be replaced.
async fn answer(reader: impl AsyncRead + Unpin, router: Router) -> Vec<u8> {
    let mut written = Vec::new();
    let exchange = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_header_size(MAX_HEAD_KIB << 10)
        .max_headers(MAX_HEADERS)
        .serve_connection(
            TokioIo::new(io::join(reader, &mut written)),
            TowerToHyperService::new(router),
        );
    let (status, reason) = match timeout(DEADLINE, exchange).await {
        Ok(Ok(())) => return written,
        Ok(Err(error)) if error.is_parse_too_large() => (
            StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
            format!("the request is over the limit of {MAX_HEAD_KIB} KiB or {MAX_HEADERS} headers"),
        ),
        Ok(Err(error)) => {
            (StatusCode::BAD_REQUEST, format!("this is not a request in plain HTTP/1: {error}"))
        }
        Err(_) => (StatusCode::REQUEST_TIMEOUT, format!("the request took over {DEADLINE:?}")),
    };
    let length = reason.len() + 1;
    let headers = "content-type: text/plain\r\nconnection: close";
    format!("HTTP/1.1 {status}\r\n{headers}\r\ncontent-length: {length}\r\n\r\n{reason}\n").into()
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_client_that_stalls_is_told_so_and_let_go() {
        // With room for one byte it stalls in the answer too.
        for (room, expected) in [(1024, "the request took over 10s\n"), (1, "H")] {
            let ((_silent, reader), (mut client, writer)) = (io::duplex(1), io::duplex(room));
            timeout(3 * DEADLINE, run(reader, writer, Router::new())).await.unwrap();
            let mut answer = String::new();
            client.read_to_string(&mut answer).await.unwrap();
            assert!(answer.ends_with(expected), "{answer}");
            assert_eq!(answer.starts_with("HTTP/1.1 408 Request Timeout\r\n"), room > 1);
        }
    }
}
