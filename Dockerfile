# The full image has `strip`. Only /opt/moorage leaves this stage.
FROM python:3.11 AS build
WORKDIR /source
COPY LICENSE README.md pyproject.toml requirements.txt ./
COPY src src
RUN python -m venv --without-pip /opt/moorage \
    && python -m pip --python /opt/moorage/bin/python install --no-cache-dir --no-compile \
        --constraint requirements.txt ".[kubernetes,ldap]"
# Libraries that a wheel bundles were patched after linking, and strip would break them.
RUN cd /opt/moorage/lib/python3*/site-packages \
    && rm -r numpy/f2py numpy/_core/include \
    && find numpy -name tests -prune -exec rm -r {} + \
    && find . -name '*.pyi' -delete \
    && find aiohttp cel_expr_python cryptography uvloop yaml -name '*.so' -exec strip --strip-unneeded {} + \
    && python -m compileall -q .

FROM python:3.11-slim
COPY --from=build /opt/moorage /opt/moorage
ENV PATH=/opt/moorage/bin:$PATH PYTHONUNBUFFERED=1
USER 65532:65532
EXPOSE 9080 9089
ENTRYPOINT ["moorage"]
CMD ["serve", "--kubernetes", "--listen=0.0.0.0:9080"]
