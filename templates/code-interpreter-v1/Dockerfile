FROM base
USER root

# Debian's SciPy asks for Pythran, which only its build needs, and that for a compiler and Boost.
RUN mkdir -p /tmp/stub/DEBIAN \
 && printf '%s\n' 'Package: no-pythran' 'Version: 1' 'Architecture: all' 'Maintainer: Warren' \
      'Provides: python3-pythran' 'Description: Stands in for Pythran' > /tmp/stub/DEBIAN/control \
 && dpkg-deb --build /tmp/stub && dpkg --install /tmp/stub.deb && rm -r /tmp/stub /tmp/stub.deb

# Without python3-munkres, matplotlib would pull in a C++ compiler.
RUN apt-get -qq update --error-on=any \
 && DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends \
      nodejs python3-ipykernel python3-matplotlib python3-munkres python3-openpyxl python3-pandas \
      python3-bs4 python3-plotly python3-requests python3-scipy python3-seaborn python3-sklearn \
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
