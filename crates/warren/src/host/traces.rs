//! Exports the server's traces, if OpenTelemetry's standard variables name a receiver.

use anyhow::{Context, Result, ensure};
use opentelemetry::{KeyValue, global};
use opentelemetry_otlp::SpanExporter;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;

/// Sends the spans that are left when it is dropped.
pub(super) struct Exporting(SdkTracerProvider);

impl Drop for Exporting {
    fn drop(&mut self) {
        if let Err(error) = tokio::task::block_in_place(|| self.0.shutdown()) {
            tracing::warn!(%error, "the last traces were not sent");
        }
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub(super) fn start() -> Result<Option<Exporting>> {
    let setting = |name| {
        variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
            .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
    };
    let is = |name, word| variable(name).is_some_and(|value| value.eq_ignore_ascii_case(word));
    let is_off = is("OTEL_SDK_DISABLED", "true") || is("OTEL_TRACES_EXPORTER", "none");
    let Some(endpoint) = setting("ENDPOINT").filter(|_| !is_off) else { return Ok(None) };
    warren_client::parse_url(&endpoint).context("OTEL_EXPORTER_OTLP_ENDPOINT")?;
    ensure!(
        setting("PROTOCOL").is_none_or(|protocol| protocol == "http/protobuf"),
        "OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf, which a collector takes on port 4318"
    );

    let exporter = SpanExporter::builder().with_http().build().context("cannot export traces")?;
    let version = KeyValue::new("service.version", env!("CARGO_PKG_VERSION"));
    let host = KeyValue::new("host.name", warren_control::host_name());
    let service = variable("OTEL_SERVICE_NAME").unwrap_or("warren".into());
    let resource = Resource::builder().with_service_name(service).with_attributes([version, host]);
    let provider = SdkTracerProvider::builder().with_resource(resource.build());
    let provider = provider.with_batch_exporter(exporter).build();
    global::set_text_map_propagator(TraceContextPropagator::new());
    global::set_tracer_provider(provider.clone());
    Ok(Some(Exporting(provider)))
}
