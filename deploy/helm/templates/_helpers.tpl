{{- define "stoker.labels" -}}
app.kubernetes.io/name: stoker
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "stoker.metadata" -}}
name: {{ .Release.Name | quote }}
labels:
  {{- include "stoker.labels" . | nindent 2 }}
{{- end }}

{{- define "stoker.settings" -}}
{{- $own := dict "host" "0.0.0.0" "port" 8000 "metrics_port" 8002 "exit_timeout_secs" .Values.drainSeconds "allow_grpc" .Values.grpc }}
{{- with .Values.model }}{{ $_ := set $own "model" . }}{{ end }}
{{- if .Values.secrets.tenants }}{{ $_ := set $own "tenants" "/etc/stoker/tenants/tenants.yaml" }}{{ end }}
{{- if .Values.secrets.tls }}
  {{- $_ := set $own "ssl_certfile" "/etc/stoker/tls/tls.crt" }}
  {{- $_ := set $own "ssl_keyfile" "/etc/stoker/tls/tls.key" }}
{{- end }}
{{- if .Values.secrets.mutualTls }}
  {{- $_ := required "secrets.mutualTls needs secrets.tls." .Values.secrets.tls }}
  {{- $_ := set $own "ssl_ca_certs" "/etc/stoker/tls/ca.crt" }}
{{- end }}
{{- range $key, $_ := $own }}
  {{- if hasKey $.Values.settings $key }}{{ fail (printf "The chart sets settings.%s itself." $key) }}{{ end }}
{{- end }}
{{- toYaml (merge $own .Values.settings) }}
{{- end }}
