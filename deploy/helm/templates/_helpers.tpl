{{- define "stoker.labels" -}}
app.kubernetes.io/name: stoker
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- with .part }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end }}

{{/* Of the pods that clients reach. */}}
{{- define "stoker.frontLabels" -}}
{{- $hasParts := or .Values.disaggregated.enabled (gt (int .Values.nodes) 1) }}
{{- include "stoker.labels" (dict "Release" .Release "part" (ternary "front" "" $hasParts)) }}
{{- end }}

{{- define "stoker.metadata" -}}
name: {{ .Release.Name | quote }}
labels:
  {{- include "stoker.labels" . | nindent 2 }}
{{- end }}

{{- define "stoker.serve" -}}
["serve", "--config", "/etc/stoker/settings/settings.yaml"]
{{- end }}

{{- define "stoker.route" -}}
{{- $args := list "route" "--config=/etc/stoker/settings/router.yaml" "--host=0.0.0.0" "--metrics-port=8002" (printf "--exit-timeout-secs=%v" .Values.drainSeconds) }}
{{- if .Values.grpc }}{{ $args = append $args "--grpc-port=8001" }}{{ end }}
{{- range $name, $value := include "stoker.guards" . | fromJson }}
  {{- $args = append $args (printf "--%s=%s" $name $value) }}
{{- end }}
{{- range $role := list "context" "generation" }}
  {{- range $index := until (int (get $.Values.disaggregated $role).replicas) }}
    {{- $args = append $args (printf "--worker=%s-%s-%d.%s-pods:8000" $.Release.Name $role $index $.Release.Name) }}
  {{- end }}
{{- end }}
{{- concat $args .Values.disaggregated.router.args | toJson }}
{{- end }}

{{/* Keys and TLS, for whichever process faces clients. */}}
{{- define "stoker.guards" -}}
{{- $own := dict }}
{{- if .Values.secrets.tenants }}{{ $_ := set $own "tenants" "/etc/stoker/tenants/tenants.yaml" }}{{ end }}
{{- if .Values.secrets.tls }}
  {{- $_ := set $own "ssl_certfile" "/etc/stoker/tls/tls.crt" }}
  {{- $_ := set $own "ssl_keyfile" "/etc/stoker/tls/tls.key" }}
{{- end }}
{{- if .Values.secrets.mutualTls }}
  {{- $_ := required "secrets.mutualTls needs secrets.tls." .Values.secrets.tls }}
  {{- $_ := set $own "ssl_ca_certs" "/etc/stoker/tls/ca.crt" }}
{{- end }}
{{- toJson $own }}
{{- end }}

{{- define "stoker.settings" -}}
{{- $own := dict "host" "0.0.0.0" "port" 8000 "metrics_port" 8002 "exit_timeout_secs" .Values.drainSeconds "allow_grpc" .Values.grpc }}
{{- with .Values.model }}{{ $_ := set $own "model" . }}{{ end }}
{{- if not .Values.disaggregated.enabled }}{{ $_ := merge $own (include "stoker.guards" . | fromJson) }}{{ end }}
{{- range $key, $_ := $own }}
  {{- if hasKey $.Values.settings $key }}{{ fail (printf "The chart sets settings.%s itself." $key) }}{{ end }}
{{- end }}
{{- $given := deepCopy .Values.settings }}
{{- if .Values.disaggregated.enabled }}
  {{- range $key, $_ := .Values.settings }}
    {{- if has (replace "-" "_" $key) (include "stoker.frontKeys" $ | splitList " ") }}{{ $_ := unset $given $key }}{{ end }}
  {{- end }}
{{- end }}
{{- toYaml (merge $own $given) }}
{{- end }}

{{/* The settings that concern clients. Behind a router, they are its alone. */}}
{{- define "stoker.frontKeys" -}}
api_key admin_key allowed_origins allowed_hosts allowed_media_domains max_queue_size max_queue_seconds max_image_bytes max_stall_seconds log_requests otlp_traces_endpoint
{{- end }}

{{- define "stoker.routerSettings" -}}
{{- $own := dict }}
{{- $keys := append (include "stoker.frontKeys" . | splitList " ") "log_format" }}
{{- range $key, $value := .Values.settings }}
  {{- if has (replace "-" "_" $key) $keys }}{{ $_ := set $own $key $value }}{{ end }}
{{- end }}
{{- toYaml $own }}
{{- end }}
