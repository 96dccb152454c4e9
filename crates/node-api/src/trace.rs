//! OpenTelemetry spans. Only a request begins a trace, so timers and probes leave none. All of this
//! does nothing unless the program has installed an exporter.

use std::collections::HashMap;

use opentelemetry::context::{FutureExt, WithContext};
use opentelemetry::trace::{SpanKind, Status, TraceContextExt, Tracer};
use opentelemetry::{Context, KeyValue, Value, global};
use warren_model::{Code, Result, word};

/// The headers that carry a trace to another process: `traceparent` and `tracestate`.
pub type TraceHeaders = HashMap<String, String>;

/// A place in a trace, for work that goes on in another task or process.
#[derive(Clone, Default)]
pub struct Trace(Context);

impl Trace {
    pub fn current() -> Self {
        Self(Context::current())
    }

    pub fn from_headers(headers: &TraceHeaders) -> Self {
        Self(global::get_text_map_propagator(|it| {
            it.extract_with_context(&Context::new(), headers)
        }))
    }

    pub fn headers(&self) -> TraceHeaders {
        let mut headers = TraceHeaders::new();
        global::get_text_map_propagator(|it| it.inject_context(&self.0, &mut headers));
        headers
    }

    /// Continues this trace, or else begins one.
    pub fn serve(&self, name: String) -> Span {
        self.start(name, SpanKind::Server)
    }

    /// Outside a trace, the span is empty and `name` is not called.
    pub fn span(&self, name: impl FnOnce() -> String) -> Span {
        match self.0.span().span_context().is_valid() {
            true => self.start(name(), SpanKind::Internal),
            false => Span(Context::new()),
        }
    }

    fn start(&self, name: String, kind: SpanKind) -> Span {
        let tracer = global::tracer("warren");
        let span = tracer.span_builder(name).with_kind(kind).start_with_context(&tracer, &self.0);
        Span(self.0.with_span(span))
    }
}

/// Ends when it is dropped.
pub struct Span(Context);

impl Span {
    pub fn set(&self, key: &'static str, value: impl Into<Value>) {
        self.0.span().set_attribute(KeyValue::new(key, value));
    }

    /// Takes only the code, since an error's detail may quote a request or a guest.
    pub fn fail(&self, code: Code) {
        self.0.span().set_status(Status::error(word(&code)));
    }

    /// Makes this the parent of the spans that `work` begins.
    pub fn enter<Work: Future>(&self, work: Work) -> WithContext<Work> {
        work.with_context(self.0.clone())
    }

    /// Passes the outcome on, and ends.
    pub fn end<T>(self, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|error| self.fail(error.code))
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        self.0.span().end();
    }
}

/// The name of an enum's variant, without its fields, which may hold secrets.
pub fn variant_name(value: &impl std::fmt::Debug) -> String {
    format!("{value:?}").chars().take_while(char::is_ascii_alphabetic).collect()
}
