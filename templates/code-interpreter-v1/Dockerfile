FROM base
USER root

# Without python3-munkres, matplotlib would pull in a C++ compiler.
RUN apt-get -qq update --error-on=any \
 && DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends \
      nodejs python3-ipykernel python3-matplotlib python3-munkres python3-openpyxl python3-pandas \
 && apt-get clean && find /var/lib/apt/lists -type f -delete

COPY server /opt/interpreter
COPY warren-interpreter /usr/local/bin/
RUN <<'END'
set -eu
for language in bash javascript; do
    mkdir -p "/usr/local/share/jupyter/kernels/$language"
    cat > "/usr/local/share/jupyter/kernels/$language/kernel.json" <<JSON
{"argv": ["python3", "/opt/interpreter/repl_kernel.py", "$language", "-f", "{connection_file}"],
 "display_name": "$language", "language": "$language"}
JSON
done
python3 -m compileall -q /opt/interpreter
END

USER user
# Builds the font cache, so that no boot has to.
RUN python3 -c 'import matplotlib.font_manager'

HEALTHCHECK --start-period=10m --timeout=10m CMD ["warren-interpreter", "--wait"]
CMD ["warren-interpreter"]
