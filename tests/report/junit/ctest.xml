<?xml version="1.0" encoding="UTF-8"?>
<testsuite name="(empty)"
	tests="16"
	failures="6"
	disabled="1"
	skipped="6"
	hostname=""
	time="0"
	timestamp="2026-12-25T19:26:02"
	>
	<testcase name="passes" classname="passes" time="0.00271446" status="run">
		<system-out></system-out>
	</testcase>
	<testcase name="fails" classname="fails" time="0.00216391" status="fail">
		<failure message=""/>
		<system-out></system-out>
	</testcase>
	<testcase name="will_fail" classname="will_fail" time="0.00224296" status="run">
		<system-out></system-out>
	</testcase>
	<testcase name="never_built" classname="never_built" time="0" status="notrun">
		<skipped message="Unable to find executable"/>
		<system-out>Unable to find executable: ./never_built</system-out>
	</testcase>
	<testcase name="needs_file" classname="needs_file" time="0" status="notrun">
		<skipped message="Required Files Missing"/>
		<system-out>Unable to find required file: absent.bin</system-out>
	</testcase>
	<testcase name="skips_by_code" classname="skips_by_code" time="0.00232327" status="notrun">
		<skipped message="SKIP_RETURN_CODE=77"/>
		<system-out></system-out>
	</testcase>
	<testcase name="skips_by_output" classname="skips_by_output" time="0.00593107" status="notrun">
		<skipped message="SKIP_REGULAR_EXPRESSION_MATCHED"/>
		<system-out>SKIP
</system-out>
	</testcase>
	<testcase name="disabled" classname="disabled" time="0" status="disabled">
		<system-out>Disabled</system-out>
	</testcase>
	<testcase name="hangs" classname="hangs" time="0.301969" status="fail">
		<failure message=""/>
		<system-out></system-out>
	</testcase>
	<testcase name="segfaults" classname="segfaults" time="0.00175844" status="fail">
		<failure message=""/>
		<system-out></system-out>
	</testcase>
	<testcase name="aborts" classname="aborts" time="0.00178051" status="fail">
		<failure message=""/>
		<system-out></system-out>
	</testcase>
	<testcase name="fixture" classname="fixture" time="0.00168201" status="fail">
		<failure message=""/>
		<system-out></system-out>
	</testcase>
	<testcase name="needs_fixture" classname="needs_fixture" time="0" status="notrun">
		<skipped message="Fixture dependency failed"/>
		<system-out>Failed test dependencies: fixture</system-out>
	</testcase>
	<testcase name="no_folder" classname="no_folder" time="0" status="notrun">
		<skipped message="Failed to change working directory"/>
		<system-out>Failed to change working directory to /absent : No such file or directory</system-out>
	</testcase>
	<testcase name="wrong_output" classname="wrong_output" time="0.00192127" status="fail">
		<failure message="Required regular expression not found. Regex=[yes
]"/>
		<system-out>no
</system-out>
	</testcase>
	<testcase name="flaky" classname="flaky" time="0.001968" status="run">
		<system-out></system-out>
	</testcase>
</testsuite>
