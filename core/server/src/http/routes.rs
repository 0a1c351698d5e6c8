//! The paths, and which requests may reach them.

use std::{
    fmt::Display,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use axum::{
    Router,
    body::HttpBody,
    extract::{Request, State},
    http::{HeaderValue, Method, StatusCode, header, uri::Authority},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::{MethodRouter, get},
};
use kvrack_backend::Result;
use serde::Serialize;

use super::{metrics, source::Source};

const TEXT: &str = "text/plain; charset=utf-8";
const MAX_BODY_MIB: u64 = 1;
const HEADERS: [(&str, &str); 3] = [
    ("cache-control", "no-store"),
    ("x-content-type-options", "nosniff"),
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
         img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
];

pub(super) fn router(source: Arc<Source>, bound: SocketAddr) -> Router {
    let unknown = "there is no such path; try /, /status, /history, /metrics, /healthz or /readyz";
    Router::new()
        .route("/", file("text/html; charset=utf-8", include_str!("page.html")))
        .route("/page.css", file("text/css; charset=utf-8", include_str!("page.css")))
        .route("/page.js", file("text/javascript; charset=utf-8", include_str!("page.js")))
        .route("/healthz", file(TEXT, "ok\n"))
        .route("/readyz", get(readyz))
        .route("/metrics", get(scrape))
        .route("/status", get(status))
        .route("/history", get(history))
        .fallback(async move || refuse(StatusCode::NOT_FOUND, unknown))
        .layer(middleware::from_fn_with_state(bound, guard))
        .with_state(source)
}

fn file(content_type: &'static str, text: &'static str) -> MethodRouter<Arc<Source>> {
    get(async move || ([(header::CONTENT_TYPE, content_type)], text))
}

async fn readyz(source: State<Arc<Source>>) -> Response {
    answer(TEXT, source.readiness().await.map(|()| "ready\n".into()))
}

async fn scrape(source: State<Arc<Source>>) -> Response {
    let report = source.report().await.map(|mut report| {
        source.labels.lock().bound(&mut report.status);
        report
    });
    answer(metrics::CONTENT_TYPE, report.and_then(metrics::encode))
}

async fn status(source: State<Arc<Source>>) -> Response {
    json(source.report().await)
}

async fn history(source: State<Arc<Source>>) -> Response {
    json(Ok(source.history.lock().clone()))
}

fn json(value: Result<impl Serialize>) -> Response {
    let encode = |value| Ok(serde_json::to_string(&value).map_err(std::io::Error::from)? + "\n");
    answer("application/json", value.and_then(encode))
}

fn answer(content_type: &'static str, text: Result<String>) -> Response {
    match text {
        Ok(text) => ([(header::CONTENT_TYPE, content_type)], text).into_response(),
        Err(error) => refuse(StatusCode::SERVICE_UNAVAILABLE, error),
    }
}

fn refuse(status: StatusCode, reason: impl Display) -> Response {
    (status, format!("{reason}\n")).into_response()
}

async fn guard(State(bound): State<SocketAddr>, request: Request, next: Next) -> Response {
    let is_private = bound.ip().to_canonical().is_loopback();
    let mut response = if is_private
        && !request.headers().get_all(header::HOST).iter().all(is_fixed)
    {
        let reason = "on loopback, the Host header must be localhost or an IP address";
        refuse(StatusCode::FORBIDDEN, reason)
    } else if !matches!(*request.method(), Method::GET | Method::HEAD) {
        let reason = "this port is read-only; use GET or HEAD, or the kvrack command for changes";
        ([(header::ALLOW, "GET, HEAD")], refuse(StatusCode::METHOD_NOT_ALLOWED, reason))
            .into_response()
    } else if request.body().size_hint().lower() > MAX_BODY_MIB << 20 {
        let reason = format!("the body is over the limit of {MAX_BODY_MIB} MiB; send none");
        refuse(StatusCode::PAYLOAD_TOO_LARGE, reason)
    } else {
        next.run(request).await
    };
    for (name, value) in HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

/// Whether no DNS server decides where this host is. A website could otherwise point its own name
/// at loopback, and read the status through a visitor's browser.
fn is_fixed(host: &HeaderValue) -> bool {
    Authority::try_from(host.as_bytes()).is_ok_and(|authority| {
        let name = authority.host();
        name.eq_ignore_ascii_case("localhost")
            || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    })
}
