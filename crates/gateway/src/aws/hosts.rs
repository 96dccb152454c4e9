//! Which of AWS's hosts are a service's own. Many names under its domains lead to customers'
//! machines, and a signed request would show those the session token.

use crate::name::Name;

const DOMAINS: [&str; 5] =
    [".amazonaws.com", ".amazonaws.com.cn", ".api.aws", ".on.aws", ".api.amazonwebservices.com.cn"];
/// Endpoints that are not named after the service that signs for them.
const ALIASES: [(&str, &str); 3] = [("dynamodb", "ddb"), ("ses", "email"), ("iotdata", "iot")];
/// Endpoints behind which any customer's code may run.
const CUSTOMERS: [&str; 6] = [
    "appsync-api",
    "appsync-realtime-api",
    "execute-api",
    "lambda-url",
    "s3-object-lambda",
    "s3-website",
];

/// `is_exact` says that the rule names this very host, and not a wildcard. A host outside AWS's
/// domains is whatever the rule takes it for.
pub(crate) fn is_host_of(service: &str, host: &Name, is_exact: bool) -> bool {
    let Some(rest) = DOMAINS.iter().find_map(|domain| host.as_str().strip_suffix(domain)) else {
        return true;
    };
    let is_region = |label: &str| {
        let parts = Vec::from_iter(label.split('-'));
        matches!(parts[..], [area, _, .., number]
            if area.len() <= 4 && area.bytes().all(|it| it.is_ascii_lowercase()) && number.parse::<u8>().is_ok())
    };
    // A service's own hosts end in SERVICE.REGION, and customers' databases in REGION.SERVICE.
    let mut labels =
        rest.rsplit('.').skip_while(|it| is_region(it) || matches!(*it, "dualstack" | "vpce"));
    let endpoint = labels.next().unwrap_or_default();
    let is_customers = labels.next().is_some_and(is_region) && !service.starts_with("s3")
        || CUSTOMERS.iter().any(|name| endpoint.starts_with(name));
    let is_named = |name: &str| {
        endpoint.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
    };
    let has_alias = ALIASES.iter().any(|&(own, alias)| own == service && is_named(alias));
    (is_named(service) || has_alias) && (is_exact || !is_customers)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn each(cases: &str, is_exact: bool, expected: bool) {
        for (service, host) in cases.split_whitespace().map(|case| case.split_once('@').unwrap()) {
            let name = format!("{host}.amazonaws.com").parse().unwrap();
            assert_eq!(is_host_of(service, &name, is_exact), expected, "{service} at {host}");
        }
    }

    #[test]
    fn a_service_has_its_regional_global_and_bucket_hosts() {
        let cases = "s3@s3 s3@a.b.s3.eu-west-1 s3@b.s3-us-west-2 s3@b.s3.dualstack.us-gov-east-1 \
            s3@my-data-1.s3 s3@s3-fips.us-east-1 sts@sts ecr@api.ecr.us-east-1 \
            bedrock@bedrock-runtime.us-east-1 dynamodb@123.ddb.us-east-1 ses@email.eu-west-1";
        each(cases, false, true);
    }

    #[test]
    fn another_services_host_or_a_customers_is_not_its_own() {
        let others = "s3@sts sts@sts.s3 ec2@ec2-1-2-3-4.compute-1 s3@s3.us-east-1.elb s3@s3x \
            s3@s3.execute-api.us-east-1";
        each(others, true, false);
        let customers = "execute-api@a.execute-api.us-east-1 rds@db.a.us-east-1.rds \
            s3@b.s3-website-us-east-1 s3@a.s3-object-lambda.us-east-1 es@search-a.us-east-1.es";
        each(customers, false, false);
        each(customers, true, true);
    }
}
