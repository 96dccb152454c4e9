# The changes that `runc`, beside this file, makes to a container's configuration.

def variables:
  ( "SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "REQUESTS_CA_BUNDLE", "PIP_CERT",
    "NODE_EXTRA_CA_CERTS", "CARGO_HTTP_CAINFO", "AWS_CA_BUNDLE", "DENO_CERT",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"
  | {name: ., value: "/dev/.warren/ca.crt"} ),
  {name: "APT_CONFIG", value: "/dev/.warren/apt.conf"},
  {name: "SYSTEM_WGETRC", value: "/dev/.warren/wgetrc"};

# A variable that is already set stays, unless it only names the system's bundle.
def trusting:
  .env |= reduce variables as {$name, $value} (. // [];
    . - ["\($name)=/etc/ssl/certs/ca-certificates.crt"]
    | if any(startswith("\($name)=")) then . else . + ["\($name)=\($value)"] end);

def mount($source):
  {destination: "/dev/.warren", $source, type: "bind", options: ["bind", "ro"]};
