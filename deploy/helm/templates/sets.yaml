{{- /* The pods that others must find by name: a model's hosts, or the two pools. */}}
{{- $serve := include "stoker.serve" . | fromJsonArray }}
{{- $sets := list }}
{{- if gt (int .Values.nodes) 1 }}
  {{- if or .Values.disaggregated.enabled .Values.autoscaling.enabled (ne (int .Values.replicas) 1) }}
    {{- fail "With several nodes, a release is one replica, with no autoscaling or pools." }}
  {{- end }}
  {{- $index := dict "fieldRef" (dict "fieldPath" "metadata.labels['apps.kubernetes.io/pod-index']") }}
  {{- $env := list
    (dict "name" "RANK" "valueFrom" $index)
    (dict "name" "WORLD_SIZE" "value" (toString .Values.nodes))
    (dict "name" "MASTER_ADDR" "value" (printf "%s-front-0.%s-pods" .Release.Name .Release.Name)) }}
  {{- $both := dict "args" $serve "env" $env "resources" .Values.resources }}
  {{- $sets = list
    (merge (dict "part" "front" "count" 1) $both)
    (merge (dict "part" "followers" "count" (sub .Values.nodes 1) "first" 1) $both) }}
{{- else if .Values.disaggregated.enabled }}
  {{- $_ := required "disaggregated needs secrets.environment, with STOKER_KV_TRANSFER_KEY." .Values.secrets.environment }}
  {{- if or .Values.autoscaling.enabled (not .Values.networkPolicy.enabled) }}
    {{- fail "disaggregated has no autoscaling, and needs networkPolicy to keep clients from its pools." }}
  {{- end }}
  {{- $env := list (dict "name" "UCX_NET_DEVICES" "value" .Values.disaggregated.netDevices) }}
  {{- range $role := list "context" "generation" }}
    {{- $pool := get $.Values.disaggregated $role }}
    {{- $args := concat $serve (list "--server-role" $role "--allow-routing") $pool.args }}
    {{- $sets = append $sets (dict "part" $role "count" $pool.replicas "args" $args "env" $env "resources" ($pool.resources | default $.Values.resources)) }}
  {{- end }}
{{- end }}
{{- range $set := $sets }}
{{- $pod := merge $set (dict "Values" $.Values "Release" $.Release "Chart" $.Chart) }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ printf "%s-%s" $.Release.Name .part | quote }}
  labels:
    {{- include "stoker.labels" $pod | nindent 4 }}
spec:
  serviceName: {{ printf "%s-pods" $.Release.Name | quote }}
  replicas: {{ .count }}
  ordinals: {start: {{ .first | default 0 }}}
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "stoker.labels" $pod | nindent 6 }}
  template:
    {{- include "stoker.pod" $pod | nindent 4 }}
{{- end }}
{{- if $sets }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ printf "%s-pods" .Release.Name | quote }}
  labels:
    {{- include "stoker.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # A leader is not ready until its followers have found it.
  selector:
    {{- include "stoker.labels" . | nindent 4 }}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ printf "%s-pods" .Release.Name | quote }}
  labels:
    {{- include "stoker.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "stoker.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # On any port: NCCL, gloo and NIXL choose their own.
    - from:
        - podSelector:
            matchLabels:
              {{- include "stoker.labels" . | nindent 14 }}
    {{- with .Values.networkPolicy.scrapers }}
    - from: {{ toJson . }}
      ports: [{port: metrics}]
    {{- end }}
{{- end }}
{{- end }}
